"""Runs the command: its parent process, its signals and its output."""
