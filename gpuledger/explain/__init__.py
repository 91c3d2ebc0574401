"""Explains why an engine failed, from its log and the ledger's audit.

log/ finds the known messages and groups them into starts. diagnosis/ works out the cause of each
failed start, and the advice. report.py formats one failure. transcript.py joins these steps.
history_match.py finds a failure's turn in the daemon's history.
"""

from gpuledger.explain.transcript import Transcript

__all__ = ["Transcript"]
