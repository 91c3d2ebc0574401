"""Text Generation Inference's messages."""

from gpuledger.engines.messages.message import StartStage, died, oom, opens, place, progress, sign

MESSAGES = (
    sign("text_generation_"),
    opens(
        StartStage.CONFIGURED,
        "text_generation_launcher: Args {",
        r'model_id: "(?P<model>[^"]{1,200})"',
        r"num_shard: Some\(<<tensor_parallel_size>>",
        r"quantize: Some\((?P<quantization>\w{1,40})",
        r"cuda_memory_fraction: <<fraction>>,",
    ),
    progress(StartStage.LOADING, "text_generation_launcher: Starting shard"),
    progress(StartStage.WARMING, "text_generation_launcher: Shard ready in"),
    progress(StartStage.WARMING, "Warming up model", is_common=True),
    progress(StartStage.SERVING, "Setting max batch total tokens to"),
    oom(
        StartStage.WARMING,
        "Not enough memory to handle",
        r"^.{1,70}? <<step_tokens>> prefill tokens",
    ),
    place(StartStage.LOADING, "Error when initializing model", is_common=True),
    place(
        StartStage.WARMING, "Method Warmup encountered an error|Unable to warmup model|}:warmup:"
    ),
    place(StartStage.CAPTURING, ", in cuda_graph_warmup"),
    place(
        StartStage.SERVING,
        "Method Prefill encountered an error|Method Decode encountered an error"
        "|:prefill{id=|:decode{size=",
    ),
    died(StartStage.BEGUN, "ShardCannotStart"),
    died(StartStage.UNKNOWN, "ShardFailed|WebserverFailed"),
)
