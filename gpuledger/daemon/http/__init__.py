"""The API and the status page, on the Unix socket and on TCP."""
