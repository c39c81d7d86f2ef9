"""The hash-chained audit log, and the session listeners that write it."""
