"""`gpuledger release`: the operator's override, which ends a lease or only its turn."""

import argparse
import json
from collections.abc import Sequence

from gpuledger.api.documents import LeaseState
from gpuledger.cli.arguments import Parser
from gpuledger.cli.target import add_target, find, token_for
from gpuledger.client import Client
from gpuledger.text import plain


def main(argv: Sequence[str]) -> int:
    parser = Parser("release", "End a lease, or only its turn. No process is stopped.")
    add_target(parser)
    parser.add_argument(
        "--turn",
        action="store_true",
        help="pass on its turn, or withdraw its request for another, and keep its claim",
    )
    parser.add_json()
    args = parser.parse_args(argv)
    lease, outcome = _release(args)
    print(json.dumps(lease) if args.json else plain(f"{lease['name']} ({lease['id']}) {outcome}"))
    return 0


def _release(args: argparse.Namespace) -> tuple[LeaseState, str]:
    """Release the lease or its turn. Return the lease, and words for what happened to it."""
    client = Client(args.socket, patience_seconds=args.connect_seconds)
    before = find(client.status()["leases"], args.lease)
    if args.turn:
        lease = client.release_turn(before["id"], token_for(before))
        did = {"starting": "has passed its turn on", "queued": "has left the queue"}
        return lease, f"{did.get(before['state'], 'had no turn')}, and keeps its claim"
    # No process has been told to exit. `freed` keeps the queue from waiting out a whole drain.
    lease = client.release(before["id"], token_for(before), freed=True)
    if not lease["turn"]:
        return lease, "has left the queue"
    return lease, "is released. No process was stopped, and memory still in use stays counted"
