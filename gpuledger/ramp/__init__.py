"""Finds the safe concurrency of a running engine, by sending it more and more requests at once.

address   where a lease's engine listens
load      its requests and its metrics
card      its memory, from the daemon
steps     what a step showed, and how large the next may be; no I/O
runner    runs the steps
report    the table and the JSON
"""
