"""`gpuledger release`: the operator's override, which ends a lease, a turn or a reservation."""

import argparse
import json
from collections.abc import Sequence

from gpuledger.api.documents import LeaseState, Reservation
from gpuledger.cli.arguments import Parser
from gpuledger.cli.target import add_target, find, find_reservation, token_for
from gpuledger.client import Client
from gpuledger.text import plain


def make_parser() -> Parser:
    parser = Parser(
        "release",
        "End a lease, only its turn, or a reservation. No process is stopped.",
        example="chat --turn",
    )
    add_target(parser)
    parser.add_argument(
        "--turn",
        action="store_true",
        help="pass on its turn, or withdraw its request for another, and keep its claim",
    )
    parser.add_json()
    return parser


def main(argv: Sequence[str]) -> int:
    args = make_parser().parse_args(argv)
    client = Client(args.socket, patience_seconds=args.connect_seconds)
    status = client.status()
    reservations = [] if args.turn else status.get("reservations", [])
    if found := find_reservation(status["leases"], reservations, args.lease):
        ended: LeaseState | Reservation = client.release_reservation(found["id"])
        outcome = "is no longer reserved"
    else:
        lease = find(status["leases"], args.lease, (entry["name"] for entry in reservations))
        ended, outcome = _release(client, lease, args)
    print(json.dumps(ended) if args.json else plain(f"{ended['name']} ({ended['id']}) {outcome}"))
    return 0


def _release(
    client: Client, before: LeaseState, args: argparse.Namespace
) -> tuple[LeaseState, str]:
    """Release the lease or its turn. Return the lease, and words for what happened to it."""
    if args.turn:
        lease = client.release_turn(before["id"], token_for(before))
        did = {"starting": "has passed its turn on", "queued": "has left the queue"}
        return lease, f"{did.get(before['state'], 'had no turn')}, and keeps its claim"
    # No process has been told to exit. `freed` keeps the queue from waiting out a whole drain.
    lease = client.release(before["id"], token_for(before), freed=True)
    if not lease["turn"]:
        return lease, "has left the queue"
    return lease, "is released. No process was stopped, and memory still in use stays counted"
