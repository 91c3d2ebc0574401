"""Works out the cause of a failed start, and what to change."""
