"""Explains why an engine failed, from its log and the ledger's audit.

log/ finds the known messages and groups them into starts. diagnosis/ works out the cause of each
failed start, and the advice. report.py formats one failure, and outcomes.py a start that did not
fail for want of memory. transcript.py joins these steps. history_match.py finds a start in the
daemon's history.
"""

from gpuledger.explain.transcript import Transcript, spill_warning

__all__ = ["Transcript", "spill_warning"]
