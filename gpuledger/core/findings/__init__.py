"""Conditions that a person should know of. Each family says what holds now; the board debounces."""
