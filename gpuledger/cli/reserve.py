"""`gpuledger reserve`: set memory aside for a tenant that takes no lease."""

import json
import pwd
from collections.abc import Sequence

from gpuledger.api.codes import read_name
from gpuledger.api.errors import ApiError
from gpuledger.api.selectors import Selector, parse_selector
from gpuledger.cli import complain
from gpuledger.cli.arguments import Parser, checked, read_positive_duration
from gpuledger.client import Client
from gpuledger.client.gpus import listed_gpus
from gpuledger.errors import MISCONFIGURED, NO_ROOM, Failure
from gpuledger.gpus.selection import named_gpus
from gpuledger.text import plain
from gpuledger.units import Size, format_duration, format_size, parse_size


def make_parser() -> Parser:
    parser = Parser(
        "reserve",
        "Set memory aside under a name. What it is for counts inside it. It replaces a reservation"
        " with the same name, and `gpuledger release NAME` ends it.",
        example="ollama 10GiB --gpus 0 --for unit:ollama.service",
    )
    add = parser.add_argument
    add("name", type=checked(read_name), metavar="NAME", help="the reservation's name")
    add("size", type=checked(read_size), metavar="SIZE", help="12GiB, 0.35 or 35%%, on each GPU")
    add("--gpus", metavar="LIST", help="indices or UUIDs, or all (default: the only GPU)")
    add(
        "--for",
        dest="selectors",
        type=checked(read_selector),
        action="append",
        default=[],
        metavar="SELECTOR",
        help="unit:, container:, pod:, user:, process:, pid: or lease:, and which; repeatable",
    )
    period = checked(read_positive_duration)
    add("--until", type=period, metavar="TIME", help="end it after this long, as in 8h")
    parser.add_socket()
    parser.add_duration("--connect-timeout", "connect", 10, "how long to wait for a daemon")
    parser.add_json()
    return parser


def main(argv: Sequence[str]) -> int:
    args = make_parser().parse_args(argv)
    client = Client(args.socket, patience_seconds=args.connect_seconds)
    status = client.status()
    if "reservations" not in status:
        raise Failure(MISCONFIGURED, "this daemon is too old for reservations: upgrade it")
    gpus = named_gpus(list(listed_gpus(status)), args.gpus)
    try:
        made = client.reserve(
            args.name,
            [gpu.uuid for gpu in gpus],
            selectors=list(map(str, args.selectors)),
            seconds=args.until,
            **args.size._asdict(),
        )
    except ApiError as error:
        raise Failure(NO_ROOM if error.code == "no_room" else MISCONFIGURED, str(error)) from None
    if None in made["used_bytes"].values() and args.selectors:
        complain("warning: the daemon cannot see processes, so their use counts beside it too")
    parts = [
        f"{format_size(made['reserved_bytes'][gpu.uuid])} on {gpu.label}"
        + (f" ({format_size(used)} in use)" if (used := made["used_bytes"][gpu.uuid]) else "")
        for gpu in gpus
    ]
    until = f", for {format_duration(args.until)}" if args.until else ""
    words = f"reserved {', '.join(parts)} as {args.name}{until}"
    print(json.dumps(made) if args.json else plain(words))
    return 0


def read_size(text: str) -> Size:
    if not any(size := parse_size(text)):
        raise ValueError(f"{text!r} cannot be reserved: write 12GiB, 0.35 or 35%")
    return size


def read_selector(text: str) -> Selector:
    """Read a selector. A user's name is looked up here, as the API takes only numbers."""
    kind, _, user = text.partition(":")
    if kind == "user" and user and not user.isdecimal():
        try:
            return Selector(kind, str(pwd.getpwnam(user).pw_uid))
        except KeyError:
            raise ValueError(f"there is no user {user!r} here: give the user's number") from None
    return parse_selector(text)
