"""Past turns, refusals, findings and memory samples."""
