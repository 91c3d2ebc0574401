"""Reads a model's config and tensor headers from the Hugging Face Hub. It needs gpuledger[hub]."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from huggingface_hub import HfApi, errors, utils

from gpuledger.errors import CommandError
from gpuledger.planning.model.checkpoint import (
    CONFIG,
    INDEX,
    Checkpoint,
    Tensor,
    indexed_shards,
    read_json,
)

_THREADS = 8


def read_remote(name: str, revision: str, token: str | None) -> Checkpoint:
    utils.disable_progress_bars()
    utils.logging.set_verbosity_error()
    try:
        return _read(HfApi(token=token), name, revision)
    except CommandError:
        raise
    except errors.GatedRepoError:
        why = "it is gated on the Hub: accept its licence there, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        why = "the Hub has no such model or revision: check the name, or set HF_TOKEN"
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        why = "the Hub cannot be asked: check the name, or download it"
    except errors.EntryNotFoundError:
        why = f"it lacks a {CONFIG} or safetensors files on the Hub: name a model that has both"
    except Exception as error:  # the client's HTTP library differs between its releases
        why = f"reading it from the Hub failed ({type(error).__name__}): download it"
    raise CommandError(f"{name} is not a folder or a downloaded model, and {why}")


def _read(api: HfApi, name: str, revision: str) -> Checkpoint:
    # In the user's cache, these small files would look like an unfinished download.
    with tempfile.TemporaryDirectory() as scratch:
        fetch = partial(api.hf_hub_download, name, revision=revision, cache_dir=scratch)
        config = read_json(str(fetch(CONFIG)))
        try:
            files = indexed_shards(str(fetch(INDEX)))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError):  # a mirror gives a bare 404
            files = ["model.safetensors"]
    with ThreadPoolExecutor(_THREADS) as pool:
        read = partial(api.parse_safetensors_file_metadata, name, revision=revision)
        headers = list(pool.map(read, files))
    tensors = (
        Tensor(key, entry.dtype, len(entry.shape), entry.data_offsets[1] - entry.data_offsets[0])
        for header in headers
        for key, entry in header.tensors.items()
    )
    return Checkpoint.of(config, tensors)
