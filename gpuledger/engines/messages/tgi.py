"""Text Generation Inference's messages."""

from gpuledger.engines.messages.message import Stage, died, oom, opens, place, progress, sign

MESSAGES = (
    sign("text_generation_"),
    opens(
        Stage.CONFIGURED,
        "text_generation_launcher: Args {",
        r'model_id: "(?P<model>[^"]{1,200})"',
        r"num_shard: Some\(<<tensor_parallel_size>>",
        r"quantize: Some\((?P<quantization>\w{1,40})",
        r"cuda_memory_fraction: <<fraction>>,",
    ),
    progress(Stage.LOADING, "text_generation_launcher: Starting shard"),
    progress(Stage.WARMING, "text_generation_launcher: Shard ready in"),
    progress(Stage.WARMING, "Warming up model", is_common=True),
    progress(Stage.SERVING, "Setting max batch total tokens to"),
    oom(Stage.WARMING, "Not enough memory to handle", r"^.{1,70}? <<step_tokens>> prefill tokens"),
    place(Stage.LOADING, "Error when initializing model", is_common=True),
    place(Stage.WARMING, "Method Warmup encountered an error"),
    place(Stage.CAPTURING, ", in cuda_graph_warmup"),
    place(
        Stage.SERVING,
        "Method Prefill encountered an error|Method Decode encountered an error"
        "|:prefill{id=|:decode{size=",
    ),
    died(Stage.BEGUN, "ShardCannotStart"),
    died(Stage.UNKNOWN, "ShardFailed|WebserverFailed"),
)
