"""Serves the status page: the files of this folder, which read the API from the browser."""

from functools import partial
from importlib import resources

from aiohttp import web

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_HEADERS = {
    # Anyone on the node chooses a process's name. Trusted Types make `innerHTML` an error.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> list[web.RouteDef]:
    """Return a route for each file. All are read now, so an upgrade cannot mix two versions."""
    found = []
    for file in resources.files(__name__).iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            found.append(web.get(path, partial(_send, file.read_bytes(), media_type)))
    return found


async def _send(content: bytes, media_type: str, _request: web.Request) -> web.Response:
    return web.Response(body=content, content_type=media_type, charset="utf-8", headers=_HEADERS)
