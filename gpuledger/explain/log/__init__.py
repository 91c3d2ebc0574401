"""Reads a log, and sorts its messages into starts."""
