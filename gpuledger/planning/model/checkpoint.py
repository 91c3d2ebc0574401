"""Reads a checkpoint's config and safetensors headers. It never reads tensor data."""

import io
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from gpuledger.errors import CommandError
from gpuledger.units import MAX_BYTES, format_size

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MOST_FILES = 4096
_MOST_JSON_BYTES = 100_000_000  # the safetensors format's own limit for a header
_SHARD = re.compile(r"(.+)-[0-9]{5}-of-([0-9]{5})\.safetensors")
_AGAIN = "download the model again"

_Fields = tuple[str, str, int, int]  # of a Tensor, which takes longer to make


class Tensor(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it: BF16
    dimensions: int
    size_bytes: int


@dataclass(frozen=True, eq=False)
class Checkpoint:
    config: Mapping[str, object]
    tensors: tuple[Tensor, ...]

    @classmethod
    def of(cls, config: Mapping[str, object], tensors: Iterable[_Fields]) -> "Checkpoint":
        """Count each layer's experts as one tensor. A large model has 100,000 of them."""
        sizes: dict[tuple[str, str, int], int] = {}
        for name, dtype, dimensions, size_bytes in tensors:
            layer, experts, rest = name.partition(".experts.")
            key = layer + experts + rest.lstrip("0123456789"), dtype, dimensions
            sizes[key] = sizes.get(key, 0) + size_bytes
        return cls(config, tuple(Tensor(*key, size_bytes) for key, size_bytes in sizes.items()))

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)


def read_checkpoint(config_folder: str, weights_folder: str) -> Checkpoint:
    """Raises CommandError if the model is incomplete, damaged or in another format."""
    files = _shards(weights_folder)
    if not os.path.lexists(path := os.path.join(config_folder, CONFIG)):
        raise CommandError(
            f"{config_folder} has no {CONFIG}: name a model in Hugging Face's layout"
        )
    checkpoint = Checkpoint.of(read_json(path), (t for file in files for t in _tensors(file)))
    if not checkpoint.size_bytes:
        raise CommandError(f"the files in {weights_folder} hold no tensors: {_AGAIN}")
    return checkpoint


def gguf_error(name: str) -> CommandError:
    return CommandError(f"{name} is in the GGUF format: only safetensors checkpoints are planned")


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        raise CommandError(f"cannot read {folder}: {error.strerror}") from None


def read_json(path: str) -> Mapping[str, object]:
    with _opened(path) as (file, size_bytes):
        if size_bytes > _MOST_JSON_BYTES:
            raise CommandError(f"{path} is {format_size(size_bytes)}, which is too large: {_AGAIN}")
        return _mapping(file.read(), path)


def indexed_shards(path: str) -> list[str]:
    """Return the files that an index names."""
    places = read_json(path).get("weight_map")
    names = set(map(str, places.values())) if isinstance(places, dict) else set()
    if not 0 < len(names) <= MOST_FILES or not all(map(str.isprintable, names)):
        raise CommandError(f"{path} does not list from 1 to {MOST_FILES} files: {_AGAIN}")
    return sorted(names)


def _shards(folder: str) -> list[str]:
    """Return one whole set of weights. A repository may hold the same weights twice."""
    present = names_in(folder)
    if INDEX in present:
        names = indexed_shards(os.path.join(folder, INDEX))
    else:
        names = _unindexed_shards(folder, present)
    paths = [os.path.join(folder, name) for name in names]
    if missing := [path for path in paths if not os.path.exists(path)]:
        raise CommandError(
            f"{folder} lacks {len(missing)} of its {len(paths)} weight files, such as"
            f" {os.path.basename(missing[0])}: finish the download"
        )
    return paths


def _unindexed_shards(folder: str, present: list[str]) -> list[str]:
    names = [name for name in present if name.endswith(".safetensors") and name[0] != "."]
    if "model.safetensors" in names:
        return ["model.safetensors"]
    if shard := next(filter(None, map(_SHARD.fullmatch, names)), None):
        count = min(int(shard[2]), MOST_FILES)
        first = 0 if f"{shard[1]}-00000-of-{shard[2]}.safetensors" in names else 1
        return [f"{shard[1]}-{n:05}-of-{shard[2]}.safetensors" for n in range(first, count + 1)]
    if names:
        return names[:MOST_FILES]
    if any(name.lower().endswith(".gguf") for name in present):
        raise gguf_error(folder)
    if any(name.endswith((".bin", ".pt", ".pth", ".onnx")) for name in present):
        raise CommandError(f"{folder} has no safetensors files: convert its weights to plan it")
    raise CommandError(
        f"{folder} has no weights: finish the download. A gated model needs its licence accepted,"
        " and HF_TOKEN"
    )


def _tensors(path: str) -> list[_Fields]:
    """Read a safetensors header: 8 bytes of length, then that many bytes of JSON."""
    with _opened(path) as (file, file_bytes):
        start = file.read(8)
        if start.startswith(b"GGUF"):
            raise gguf_error(path)
        if start == b"version ":
            raise CommandError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`")
        length = int.from_bytes(start, "little")
        if length > _MOST_JSON_BYTES:
            raise CommandError(
                f"{path} claims a header of {length:,} bytes, so it is damaged: {_AGAIN}"
            )
        _require_size(path, file_bytes, 8 + length)
        header = _mapping(file.read(length), f"the header of {path}")
    tensors, last = [], 0
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        try:
            first, end = entry["data_offsets"]  # type: ignore[index]
            dtype, dimensions = str(entry["dtype"]), len(entry["shape"])  # type: ignore[index]
            is_valid = 0 <= first <= end <= MAX_BYTES
        except (TypeError, KeyError, ValueError):
            is_valid = False
        if not is_valid:
            raise CommandError(f"the header of {path} has a malformed tensor: {_AGAIN}")
        tensors.append((name, dtype, dimensions, int(end - first)))
        last = end if end > last else last
    _require_size(path, file_bytes, 8 + length + last)
    return tensors


def _require_size(path: str, file_bytes: int, whole_bytes: int) -> None:
    if file_bytes < whole_bytes:
        raise CommandError(
            f"{path} is cut short, at {file_bytes:,} of {whole_bytes:,} bytes: finish the download"
        )


def _mapping(content: bytes, called: str) -> dict[str, object]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise CommandError(f"{called} is not valid JSON{where}: {_AGAIN}") from None
    if not isinstance(document, dict):
        raise CommandError(f"{called} is not a JSON object: {_AGAIN}")
    return document


@contextmanager
def _opened(path: str) -> Iterator[tuple[BinaryIO, int]]:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):  # opening a pipe would wait for a writer
            raise CommandError(f"{path} is not a regular file: check the path and its mount")
        # A larger buffer would read ahead into the tensors.
        with io.BufferedReader(io.FileIO(path), buffer_size=1) as file:
            yield file, found.st_size
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
