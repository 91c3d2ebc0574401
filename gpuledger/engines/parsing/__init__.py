"""Reads command lines and config files as the engines' own parsers do."""
