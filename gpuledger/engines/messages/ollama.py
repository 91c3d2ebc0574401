"""Ollama's own messages. Each load of a model counts as a start."""

from gpuledger.engines.messages.message import StartStage, died, early, oom, opens, progress, sign

_GPU = r"^\D{1,30}? id=(?P<device>[\w-]{1,64}?)(?:filter_id|library)="

MESSAGES = (
    sign("source=sched.go|source=server.go|source=ggml.go|ollama/models/|ollama/ollama/"),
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
    early(StartStage.BEGUN, 'msg="starting llama server"'),
    progress(StartStage.BEGUN, 'msg="total memory"', r'^\D{1,30}="<<required_bytes>>"'),
    progress(
        StartStage.BEGUN, 'msg="offloaded', r"^\D{1,30} <<gpu_layers>>/<<model_layers>> layers"
    ),
    progress(StartStage.SERVING, "llama runner started in"),
    oom(StartStage.BEGUN, "memory layout cannot be allocated"),
    died(StartStage.BEGUN, "error loading llama server|llama runner process has terminated"),
    died(StartStage.SERVING, "error was encountered while running the model"),
    died(
        StartStage.UNKNOWN, 'msg="llama runner terminated"|llama runner process no longer running'
    ),
)
