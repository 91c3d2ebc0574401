"""Conditions that a person should know of. Each family yields what holds now; `board` debounces."""
