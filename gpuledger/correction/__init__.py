"""All of `--exact`: takes the neighbours out of the measurement that sizes an engine's cache."""
