"""Reads the addresses of daemons' listeners, from the command line and from a file."""

import ipaddress
import re

from gpuledger.api.address import DEFAULT_PORT
from gpuledger.text import read_text

MAX_NODES = 500  # each takes a descriptor, and the usual limit is 1,024

_MAX_FILE_BYTES = 1 << 20
_ADDRESS = re.compile(
    r"(?P<scheme>https?://)?(?P<host>\w[\w.-]{0,252}|\[[0-9a-f:.]{2,45}\])(?::(?P<port>\d{1,5}))?"
    r"(?P<path>(?:/[\w.:%~-]+)*?)(?:/v1/status|/metrics)?/?",
    re.ASCII | re.IGNORECASE,
)


def parse_url(text: str) -> str:
    """Return a listener's URL, with no slash at its end. A bare host gets the default port."""
    found = _ADDRESS.fullmatch(text.strip())
    if not found or not _is_host(found["host"]) or not 0 < int(found["port"] or 1) < 1 << 16:
        what = "a name with a user or a password" if "@" in text else repr(text[:80])
        raise ValueError(f"{what} is not an address: write gpu-1, gpu-1:10127 or https://gpu-1/")
    port = found["port"] or (None if found["scheme"] else DEFAULT_PORT)
    start = f"{found['scheme'] or 'http://'}{found['host']}".lower()
    return start + (f":{port}" if port else "") + found["path"]


def _is_host(text: str) -> bool:
    """Brackets must hold an IPv6 address."""
    try:
        return not text.startswith("[") or bool(ipaddress.IPv6Address(text[1:-1]))
    except ValueError:
        return False


def read_urls(path: str) -> list[str]:
    """Read a file with an address on each line, where `#` begins a comment. `-` is stdin."""
    try:
        text = read_text("/dev/stdin" if path == "-" else path, _MAX_FILE_BYTES)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    urls = []
    for number, line in enumerate(text.splitlines(), 1):
        if address := line.partition("#")[0].strip():
            try:
                urls.append(parse_url(address))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}, one on a line") from None
    if not urls:
        raise ValueError(f"{path} has no address: write one on each line, such as gpu-1:10127")
    return urls
