"""Ollama's own messages. Each load of a model counts as a start."""

from gpuledger.engines.messages.message import Stage, died, early, oom, opens, progress, sign

_GPU = r"^\D{1,30}? id=(?P<device>[\w-]{1,64}?)(?:filter_id|library)="

MESSAGES = (
    sign("source=sched.go|source=server.go|source=ggml.go|ollama/models/|ollama/ollama/"),
    opens(Stage.CONFIGURED, 'msg="server config"'),
    progress(
        Stage.CONFIGURED,
        'msg="inference compute"',
        _GPU,
        r'total="<<capacity_bytes>>"',
        only_if=r"(?!.{1,120} library=cpu)",
    ),
    early(
        Stage.BEGUN,
        'msg="offload to|msg=offload library=',
        r"layers\.requested=<<asked_layers>>",
        r"layers\.model=<<model_layers>> layers\.offload=<<gpu_layers>>",
        r'^(?!.{1,20} cpu) .{1,400}? memory\.available="\[?<<available_bytes...>>',
        r'memory\.required\.full="<<required_bytes>>"',
    ),
    early(Stage.BEGUN, 'msg="gpu memory"', _GPU, r'available="<<available_bytes>>"'),
    early(Stage.BEGUN, 'msg="loading model" "model layers"', r"requested=<<asked_layers>>"),
    early(Stage.BEGUN, 'msg="starting llama server"'),
    progress(Stage.BEGUN, 'msg="total memory"', r'^\D{1,30}="<<required_bytes>>"'),
    progress(Stage.BEGUN, 'msg="offloaded', r"^\D{1,30} <<gpu_layers>>/<<model_layers>> layers"),
    progress(Stage.SERVING, "llama runner started in"),
    oom(Stage.BEGUN, "memory layout cannot be allocated"),
    died(Stage.BEGUN, "error loading llama server|llama runner process has terminated"),
    died(Stage.SERVING, "error was encountered while running the model"),
    died(Stage.UNKNOWN, 'msg="llama runner terminated"|llama runner process no longer running'),
)
