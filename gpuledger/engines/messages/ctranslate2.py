"""The messages of CTranslate2, which faster-whisper runs on."""

from gpuledger.engines.messages.message import StartStage, oom, place

# A reader of logs may have taken the `\t` of a Windows path for a tab.
_FRAME, _PACKAGE = "ranscribe.py", r"faster_whisper.{0,3}"

MESSAGES = (
    oom(
        StartStage.UNKNOWN,
        "CUDA failed with error out of memory|cuBLAS failed with status CUBLAS_STATUS_ALLOC_FAILED",
    ),
    place(StartStage.LOADING, _FRAME, only_if=r".{1,30}, in __init__", only_after=_PACKAGE),
    place(StartStage.SERVING, _FRAME, only_if=r'[^"]{1,12}", line', only_after=_PACKAGE),
    place(StartStage.LOADING, "ctranslate2.models.|ctranslate2.Translator(|ctranslate2.Generator("),
    place(
        StartStage.SERVING, ", in generate_segment|, in generate_with_fallback|.translate_batch("
    ),
)
