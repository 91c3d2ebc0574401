"""The options of `status` and `top`, which say what daemons to read and what to show of them."""

import argparse

from gpuledger.cli.arguments import Parser, checked
from gpuledger.cli.fleet import Fleet, addresses
from gpuledger.cli.views.filters import StatusFilter, parse_room


def add_scope(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a tenant's name, or a lease's id")
    parser.add_argument("--gpu", help="only this GPU: an index, or the start of a UUID")
    parser.add_argument(
        "--fits", type=checked(parse_room), metavar="SIZE", help="only GPUs with this much room"
    )
    parser.add_socket()
    parser.add_argument(
        "--url",
        type=checked(addresses.parse_url),
        action="append",
        default=[],
        dest="urls",
        metavar="URL",
        help="read this daemon's --listen address instead of the socket; may be repeated",
    )
    parser.add_argument(
        "--url-file",
        type=checked(addresses.read_urls),
        action="extend",
        dest="urls",
        metavar="FILE",
        help="a file with a URL on each line, or - for stdin",
    )
    parser.add_duration("--timeout", "timeout", 2, "how long to wait for a --url")


def read_scope(parser: Parser, args: argparse.Namespace) -> tuple[Fleet | None, StatusFilter]:
    """Return the nodes to read, which are None for the socket, and what to show."""
    urls = list(dict.fromkeys(args.urls))
    if urls and args.socket:
        parser.error("--url and --url-file take the place of --socket")
    if len(urls) > addresses.MAX_NODES:
        parser.error(f"{len(urls)} nodes are too many: give {addresses.MAX_NODES} at most")
    if not args.timeout_seconds:
        parser.error("--timeout must be above 0s")
    fleet = Fleet(urls, args.timeout_seconds) if urls else None
    return fleet, StatusFilter(args.name or None, args.gpu or None, args.fits)
