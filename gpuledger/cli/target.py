"""Finds the lease that `turn` and `release` act on, and the token for changing it."""

from collections.abc import Iterable

from gpuledger.api import environment
from gpuledger.api.documents import LeaseState, Reservation
from gpuledger.cli.arguments import Parser
from gpuledger.errors import MISCONFIGURED, Failure

_MOST_NAMES = 10


def add_target(parser: Parser) -> None:
    parser.add_argument("lease", metavar="NAME|ID", help="the lease, as `gpuledger status` has it")
    parser.add_socket()
    parser.add_duration("--connect-timeout", "connect", 10, "how long to wait for a daemon")


def find(leases: list[LeaseState], name: str, also: Iterable[str] = ()) -> LeaseState:
    """Return the lease with this id or name. Raises Failure unless exactly one matches.

    `also` is the other names that the command takes, for the error.
    """
    found = [x for x in leases if x["id"] == name] or [x for x in leases if x["name"] == name]
    if len(found) == 1:
        return found[0]
    if found:
        ids = ", ".join(f"{lease['id']} ({lease['state']})" for lease in found)
        raise Failure(MISCONFIGURED, f"{len(found)} leases are called {name}: give one of {ids}")
    names = sorted({lease["name"] for lease in leases}.union(also))
    listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
    fix = f"choose from {listed}" if names else "start one with `gpuledger run`"
    raise Failure(MISCONFIGURED, f"no live lease is called {name!r}: {fix}")


def find_reservation(
    leases: list[LeaseState], reservations: list[Reservation], name: str
) -> Reservation | None:
    """Return the reservation with this id or name. A lease with that name comes first."""
    found = [x for x in reservations if name in (x["id"], x["name"])]
    if any(name in (lease["id"], lease["name"]) for lease in leases) or not found:
        return None
    if found[1:]:
        ids = ", ".join(f"{x['id']} ({x['origin']})" for x in found)
        raise Failure(
            MISCONFIGURED, f"{len(found)} reservations are called {name}: give one of {ids}"
        )
    return found[0]


def token_for(lease: LeaseState) -> str | None:
    """Return the enclosing wrapper's token, if that wrapper holds this lease.

    The daemon rejects another lease's token, even from root.
    """
    wrapper = environment.wrapper()
    return wrapper.token if wrapper and wrapper.lease_id == lease["id"] else None
