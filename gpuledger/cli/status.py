"""`gpuledger status`: the ledger now, of this node or of several."""

from collections.abc import Sequence

from gpuledger.cli.arguments import Parser
from gpuledger.cli.fleet import NodeReply
from gpuledger.cli.scope import add_scope, read_scope
from gpuledger.cli.views import ledger, overview, tables
from gpuledger.errors import NO_DAEMON, NO_ROOM


def make_parser() -> Parser:
    parser = Parser(
        "status",
        "Show each GPU's memory by tenant, the queue and the open findings.",
        example="--url gpu-1 --url gpu-2 --fits 30GiB",
    )
    add_scope(parser)
    parser.add_json()
    return parser


def main(argv: Sequence[str]) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    fleet, wanted = read_scope(parser, args)
    if fleet:
        replies = fleet.read()
    else:
        with tables.connected(args.socket) as client:
            replies = [NodeReply("", client.status())]
    statuses = [reply.status for reply in replies if reply.status]
    if len(statuses) == len(replies):  # otherwise it may be on a node that did not answer
        wanted.check(statuses)
    if args.json:
        tables.show_json(overview.as_json(replies, wanted) if fleet else wanted.apply(statuses[0]))
    elif status := overview.only_status(replies, wanted):
        heading = [f"Node {overview.names(replies)[0]}", ""] if fleet else []
        tables.show([*heading, *ledger.lines(status, wanted)])
    else:
        tables.show(overview.lines(replies, wanted))
    if not statuses:
        return NO_DAEMON
    return NO_ROOM if wanted.fits and not any(wanted.apply(x)["gpus"] for x in statuses) else 0
