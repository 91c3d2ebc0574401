"""The node's GPUs: what they are, how they are read, and which of them a process will use."""
