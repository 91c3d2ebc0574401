"""Decides when the command has finished allocating."""
