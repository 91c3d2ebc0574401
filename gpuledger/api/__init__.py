"""The contract between the daemon and its clients: documents, codes, address and wording."""
