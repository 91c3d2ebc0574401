"""The messages of CTranslate2, which faster-whisper runs on."""

from gpuledger.engines.messages.message import StartStage, oom, place

MESSAGES = (
    oom(
        StartStage.UNKNOWN,
        "CUDA failed with error out of memory|cuBLAS failed with status CUBLAS_STATUS_ALLOC_FAILED",
    ),
    # A reader of logs may have taken the `\t` of a Windows path for a tab.
    place(
        StartStage.LOADING,
        "ranscribe.py",
        only_if=r".{1,30}, in __init__",
        only_after=r"faster_whisper.{0,3}",
    ),
    place(StartStage.LOADING, "ctranslate2.models.|ctranslate2.Translator(|ctranslate2.Generator("),
    place(
        StartStage.SERVING, ", in generate_segment|, in generate_with_fallback|.translate_batch("
    ),
)
