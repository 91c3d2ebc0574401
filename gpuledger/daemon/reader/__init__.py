"""The child process that reads the GPUs, and its supervision."""
