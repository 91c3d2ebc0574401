"""Finds the engines in a Compose file, with their GPUs, variables and mounted models."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from gpuledger.errors import CommandError
from gpuledger.planning.candidate import Wish
from gpuledger.planning.files.entries import about, is_wrapped, read_wish, with_fields, words_of
from gpuledger.planning.model.locate import cache_folder, mounted_from
from gpuledger.planning.vllm.releases import read_version
from gpuledger.text import read_text

EXTENSION = "x-gpuledger"
_VLLM_IMAGE = re.compile(r"(?:.*/)?vllm-openai(?::([^@]*))?(@.*)?")
_VARIABLE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?)([-?+])([^{}]*))?\})")
_ASSIGNMENT = re.compile(r"""^(?:export )?(\w+) *= *(?:"(.*)"|'(.*)'|(.*?))(?: +#.*)?\s*$""", re.M)


def read_services(
    services: Mapping[object, object], folder: str, environ: Mapping[str, str], requests: int
) -> tuple[list[Wish], list[str]]:
    """Return the engines, and a note on each other service that has a GPU and no size."""
    variables, wishes, notes = _dot_env(folder) | dict(environ), [], []
    for name, fields in services.items():
        with about(f"the service {name}"):
            service = _Service(fields if isinstance(fields, dict) else {}, folder, variables)
            wish = service.wish(str(name), requests)
        if wish:
            wishes.append(wish)
        elif service.computes:
            fix = f"give it `{EXTENSION}: {{memory: SIZE}}`"
            notes.append(f"The service {name} has a GPU, and is not counted: {fix}.")
    return wishes, notes


class _Service:
    def __init__(
        self, fields: Mapping[str, object], folder: str, variables: Mapping[str, str]
    ) -> None:
        self._fields, self._folder, self._variables = fields, folder, variables
        reserved: object = fields
        for key in ("deploy", "resources", "reservations", "devices"):
            reserved = reserved.get(key) if isinstance(reserved, dict) else None
        listed = [*_items(reserved), *_items(fields.get("gpus"))]
        self._devices = [device for device in listed if isinstance(device, dict)]

    @property
    def computes(self) -> bool:
        """Whether it has a GPU for more than reading its state, as gpuledger's daemon does."""
        has_all = self._fields.get("gpus") == "all" or self._fields.get("runtime") == "nvidia"
        needs = [_items(device.get("capabilities")) for device in self._devices]
        return has_all or any("utility" not in need or "compute" in need for need in needs)

    def wish(self, name: str, requests: int) -> Wish | None:
        image = _VLLM_IMAGE.fullmatch(self._filled(self._fields.get("image")))
        entrypoint = self._fields.get("entrypoint")
        argv = ["vllm", "serve"] if image and entrypoint is None else self._words(entrypoint)
        argv += self._words(self._fields.get("command"))
        extension = self._fields.get(EXTENSION) or {}
        if not isinstance(extension, dict):
            raise CommandError(f"write {EXTENSION} as a mapping, such as {{requests: 4}}")
        if not (extension or is_wrapped(argv) or self.computes or "vllm" in " ".join(argv)):
            return None
        mounts = self._mounts()
        argv = [
            mounted_from(word, mounts) or word if before == "--config" else word
            for before, word in zip(["", *argv], argv, strict=False)
        ]
        wish = read_wish(argv or ["..."], self._environ(mounts), requests)
        ids = [
            self._filled(n) for device in self._devices for n in _items(device.get("device_ids"))
        ]
        inside = [ids[int(n)] for n in wish.gpus if n.isdecimal() and int(n) < len(ids)]
        version = read_version(image[1] or "") if image else None
        gpus = tuple(inside or ids) or wish.gpus
        wish = with_fields(replace(wish, name=name, gpus=gpus, version=version), extension)
        if wish.command.engine.kind != "vllm" and not wish.size:
            if image:
                raise CommandError("its command cannot be read as `vllm serve`: write it plainly")
            return None
        return replace(wish, mounts=mounts)

    def _words(self, command: object) -> list[str]:
        if isinstance(command, str):
            return words_of(self._filled(command))
        return [self._filled(word) for word in words_of(command or [])]

    def _environ(self, mounts: Mapping[str, str]) -> dict[str, str]:
        """The container's variables. The user's cache stands in for one that is not mounted."""
        given = self._fields.get("environment")
        if not isinstance(given, dict):
            pairs = (self._filled(item).partition("=") for item in _items(given))
            given = {name: value if equals else None for name, equals, value in pairs}
        environ = {"HOME": "/root", "HF_TOKEN": self._variables.get("HF_TOKEN", "")}
        for name, value in given.items():
            environ[str(name)] = (
                self._variables.get(name, "") if value is None else self._filled(value)
            )
        if not mounted_from(cache_folder(environ), mounts):
            environ["HF_HUB_CACHE"] = cache_folder(self._variables)
        return environ

    def _mounts(self) -> dict[str, str]:
        """The bind mounts. A named volume's folder is Docker's own."""
        mounts = {}
        for volume in _items(self._fields.get("volumes")):
            if isinstance(volume, dict):
                source, target = (self._filled(volume.get(key)) for key in ("source", "target"))
            else:
                source, target, *_ = [*self._filled(volume).split(":"), ""]
            if target and source.startswith((".", "/", "~")):
                here = os.path.join(self._folder, os.path.expanduser(source))
                mounts[os.path.normpath(target)] = os.path.normpath(here)
        return mounts

    def _filled(self, value: object) -> str:
        """Put in the values of variables, as Compose does."""

        def fill(match: re.Match[str]) -> str:
            if match[0] == "$$":
                return "$"
            found = self._variables.get(match[1] or match[2])
            is_set = bool(found) if match[3] else found is not None
            if match[4] == "+":
                return match[5] if is_set else ""
            return match[5] if match[4] == "-" and not is_set else found or ""

        return "" if isinstance(value, list | dict | None) else _VARIABLE.sub(fill, str(value))


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _dot_env(folder: str) -> dict[str, str]:
    path = os.path.join(folder, ".env")
    try:
        text = read_text(path, 1 << 20) if os.path.isfile(path) else ""
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from None
    return {name: "".join(values) for name, *values in _ASSIGNMENT.findall(text)}
