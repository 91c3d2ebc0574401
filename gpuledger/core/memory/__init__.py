"""Who holds the memory on one GPU, and what moved during a turn."""
