"""Says what a vLLM engine needs before it starts, from its command and its model's files.

    model/       reads a checkpoint's config and headers, and names each layer's cache
    vllm/        vLLM's rules: weights, overhead and cache, joined in a Footprint
    records      corrects a footprint by past starts
    candidate    an engine to be planned, and the room that it takes on a kind of card
    split        chooses cards for several engines, and divides the spare room
    outcome      one engine's plan; advice has the levers, and report the text
    redaction    takes keys and tokens out of the command that is printed
    files/       reads the engines from a YAML list or a Compose file
    before_start the questions that the wrapper asks, which never raise or hang

Nothing here imports torch or transformers, or reads a tensor's data.
"""

from gpuledger.planning.before_start import (
    BudgetCheck,
    ModelForecast,
    PlannedClaim,
    Unplanned,
    forecast,
)
from gpuledger.planning.records import MOST_RECORDS, StartRecord, past_starts

__all__ = [
    "MOST_RECORDS",
    "BudgetCheck",
    "ModelForecast",
    "PlannedClaim",
    "StartRecord",
    "Unplanned",
    "forecast",
    "past_starts",
]
