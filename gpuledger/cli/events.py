"""`gpuledger events`: the ledger's changes as they happen, a line each."""

import json
from collections.abc import Sequence

from gpuledger.cli.arguments import Parser
from gpuledger.client import Client
from gpuledger.text import plain


def main(argv: Sequence[str]) -> int:
    parser = Parser("events", "Print the ledger's changes as they happen.")
    parser.add_json()
    parser.add_socket()
    args = parser.parse_args(argv)
    for kind, data in Client(args.socket).events():
        event = json.loads(data)
        words = event.get("message") or f"{event['name']} is {event['state']}: {event['reason']}"
        print(json.dumps({"event": kind, **event}) if args.json else plain(words), flush=True)
    return 0
