"""Reads the engines to plan from a short YAML list, or from a Compose file."""
