"""The SQLite file that keeps the ledger and its history."""
