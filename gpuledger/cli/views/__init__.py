"""Draws the ledger on a terminal."""
