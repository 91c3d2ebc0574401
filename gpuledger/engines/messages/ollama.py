"""Ollama's own messages. Each load of a model counts as a start."""

from gpuledger.engines.messages.message import StartStage, died, early, oom, opens, progress, sign

_GPU = r"^\D{1,30}? id=(?P<device>[\w-]{1,64}?)(?:filter_id|library)="

MESSAGES = (
    sign("source=sched.go|source=server.go|source=llama_server.go|source=runner.go|source=ggml.go"),
    sign(r"ollama/models/|ollama/ollama/|ollama\models|ollama\llm|panic: unable to load model"),
    sign("[GIN]", only_if=r'.{1,120}? "/api/(?:chat|generate|embed)'),
    opens(StartStage.CONFIGURED, 'msg="server config"'),
    progress(
        StartStage.CONFIGURED,
        'msg="inference compute"',
        _GPU,
        r'total="<<capacity_bytes>>"',
        only_if=r"(?!.{1,120} library=cpu)",
    ),
    early(
        StartStage.BEGUN,
        'msg="offload to|msg=offload library=',
        r"layers\.requested=<<asked_layers>>",
        r"layers\.model=<<model_layers>> layers\.offload=<<gpu_layers>>",
        r'^(?!.{1,20} cpu) .{1,400}? memory\.available="\[?<<available_bytes...>>',
        r'memory\.required\.full="<<required_bytes>>"',
    ),
    early(StartStage.BEGUN, 'msg="gpu memory"', _GPU, r'available="<<available_bytes>>"'),
    early(StartStage.BEGUN, 'msg="loading model" "model layers"', r"requested=<<asked_layers>>"),
    early(StartStage.BEGUN, 'msg="starting llama server"|msg="starting llama-server"'),
    progress(StartStage.BEGUN, 'msg="total memory"', r'^\D{1,30}="<<required_bytes>>"'),
    progress(
        StartStage.BEGUN, 'msg="offloaded', r"^\D{1,30} <<gpu_layers>>/<<model_layers>> layers"
    ),
    progress(StartStage.SERVING, 'llama runner started in|msg="llama-server started in'),
    oom(StartStage.BEGUN, "memory layout cannot be allocated"),
    died(
        StartStage.BEGUN,
        'error loading llama server|msg="Load failed"|llama runner process has terminated'
        "|llama-server process has terminated",
    ),
    died(StartStage.SERVING, "error was encountered while running the model"),
    died(StartStage.UNKNOWN, "llama runner process no longer running"),
    # At the level DEBUG, this is an idle model that was unloaded.
    died(StartStage.UNKNOWN, 'msg="llama runner terminated"', only_after=r"ERROR source=.{1,30}"),
)
