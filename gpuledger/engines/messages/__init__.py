"""The log messages of each engine. The wrapper and `explain` both read them from here.

message.py says what a message is. Each engine has one module, which lists its `MESSAGES` and names
those that the wrapper watches. libraries.py has the messages that any engine may print, and
unknown.py judges an allocation failure in a wording that no module knows.
"""

from gpuledger.engines.messages.message import Message, Role, StartStage

VLLM, SGLANG, LLAMA, OLLAMA = "vLLM", "SGLang", "llama.cpp", "Ollama"
TENSORRT, TGI, CTRANSLATE2 = "TensorRT-LLM", "TGI", "CTranslate2"

# Marks a line in which vLLM or SGLang quotes a request or an answer, which may say anything.
QUOTES_A_CLIENT = (
    r"Received request \S+ prompt:|Request \S+ details: prompt:|Generated response \S+"
    r"|(?:Receive|Finish): obj="
)

__all__ = ["Message", "Role", "StartStage"]
