"""The JSON bodies and query strings that the API takes, with their limits."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuledger.api.codes import MAX_LABELS, MAX_PRIORITY, ExitOutcome, PlacementPolicy
from gpuledger.api.selectors import MAX_SELECTORS, parse_selector
from gpuledger.core.lease import Want
from gpuledger.units import MAX_BYTES, MAX_SECONDS

MAX_BODY_BYTES = 64 * 1024
MAX_KEY_CHARACTERS = 256

Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._:/@-]{1,128}$")]
Uuid = Annotated[str, Meta(min_length=1, max_length=128)]
Uuids = Annotated[list[Uuid], Meta(min_length=1, max_length=64)]
Bytes = Annotated[int, Meta(ge=0, le=MAX_BYTES)]
Size = Annotated[int, Meta(gt=0, le=MAX_BYTES)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
UnixTime = Annotated[float, Meta(ge=0, le=1e11)]
Text = Annotated[str, Meta(max_length=256)]


class Strict(Struct, forbid_unknown_fields=True):
    """Rejects unknown fields: a misspelt size would otherwise claim the rest of the card."""


class Nothing(Strict):
    pass


def _check_name_and_gpus(name: str, gpus: list[str]) -> None:
    if name.endswith("\n"):  # which Python's `$` lets through
        raise ValueError("`name` ends with a line break")
    if len(set(gpus)) < len(gpus):
        raise ValueError("`gpus` names a GPU twice")


class ReservationRequest(Strict):
    name: Name
    gpus: Uuids
    bytes: Size | None = None
    fraction: Fraction | None = None
    selectors: Annotated[list[Text], Meta(max_length=MAX_SELECTORS)] = []
    seconds: Annotated[float, Meta(gt=0, le=MAX_SECONDS)] | None = None

    def __post_init__(self) -> None:
        _check_name_and_gpus(self.name, self.gpus)
        if (self.bytes is None) == (self.fraction is None):
            raise ValueError("give one of `bytes` and `fraction`")
        if [parse_selector(text).kind for text in self.selectors].count("pid") > 1:
            raise ValueError("a reservation ends with its process, so give only one `pid:`")


class LeaseRequest(Strict):
    name: Name
    gpus: Uuids
    bytes: Size | None = None
    fraction: Fraction | None = None
    free_fraction: Fraction | None = None
    min_bytes: Size | None = None
    wait_seconds: Seconds = 0
    holder_pid: Annotated[int, Meta(ge=1, le=2**22)] | None = None
    config_key: Text | None = None
    labels: Annotated[dict[Text, Text], Meta(max_length=MAX_LABELS)] = {}
    adopt: bool = False
    exact: bool = False
    overlap: bool = False
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    keep_room_seconds: Seconds = 0
    gpu_count: Annotated[int, Meta(ge=1, le=64)] | None = None
    placement: PlacementPolicy = PlacementPolicy.SPREAD
    full_bytes: Annotated[dict[Uuid, Bytes], Meta(max_length=64)] = {}

    def __post_init__(self) -> None:
        _check_name_and_gpus(self.name, self.gpus)
        if self.adopt and self.gpu_count:
            raise ValueError("an engine that is adopted already has its GPUs: drop `gpu_count`")
        if [self.bytes, self.fraction, self.free_fraction].count(None) < 2:
            raise ValueError("give only one of `bytes`, `fraction` and `free_fraction`")
        if self.bytes and self.min_bytes and self.min_bytes > self.bytes:
            raise ValueError("`min_bytes` is larger than `bytes`")

    def want(self) -> Want:
        sizes = self.bytes, self.fraction, self.free_fraction, self.min_bytes
        return Want(*sizes, self.wait_seconds)


class JoinRequest(Strict):
    pid: Annotated[int, Meta(ge=1, le=2**22)] | None = None


class ReadyRequest(Strict):
    turn: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    kv_cache_bytes: Bytes | None = None
    bytes: Bytes | None = None
    hand_to: Name | None = None

    def __post_init__(self) -> None:
        if self.hand_to is not None:
            _check_name_and_gpus(self.hand_to, [])
            if self.bytes is None:
                raise ValueError("`hand_to` hands over what `bytes` frees: give `bytes` too")


class TurnRequest(Strict):
    bytes: Bytes | None = None
    wait_seconds: Seconds = 0
    bound: bool = False
    wake: bool = False

    def __post_init__(self) -> None:
        if self.wake and self.bytes is not None:
            raise ValueError("give only one of `bytes` and `wake`")


class AllocatedRequest(Strict):
    gpu: Uuid
    corrected_bytes: Annotated[int, Meta(ge=-MAX_BYTES, le=MAX_BYTES)] | None = None


class ExitRequest(Strict):
    outcome: ExitOutcome
    status: Annotated[int, Meta(ge=0, le=255)] | None = None
    signal: Annotated[int, Meta(ge=1, le=64)] | None = None
    failure: Annotated[str, Meta(pattern=r"^[a-z0-9_]{1,64}$")] | None = None
    seconds_ago: Seconds | None = None


class FiguresRequest(Strict):
    key: Text
    budget_bytes: Size
    kv_cache_bytes: Annotated[int, Meta(ge=-MAX_BYTES, le=MAX_BYTES)] | None = None
    lacked_cache: bool = False
    weights_bytes: Bytes | None = None
    max_concurrency: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    request_bytes: Bytes | None = None
    compiled: bool = False
    checkpoint_bytes: Bytes | None = None


class StartsQuery(Strict):
    key: Text = ""


class CreateQuery(Struct):  # not strict: 0.1.0 ignored the query
    replaces: Text = ""


class WaitQuery(Strict):
    wait: Annotated[float, Meta(ge=0, le=300)] = 0


class ReleaseQuery(Strict):
    freed: bool = False
    keep_room: bool = True


class EventsQuery(Struct):  # not strict: 0.1.0 ignored the query
    all: bool = False


class HistoryQuery(Strict):
    since: UnixTime = 0
    until: UnixTime | None = None
    gpu: Uuid | None = None
    lease: Name | None = None
    kind: Literal["turn", "start", "exit", "refusal", "finding"] | None = None
    limit: Annotated[int, Meta(ge=0, le=1000)] = 100
    points: Annotated[int, Meta(ge=0, le=2000)] = 0
