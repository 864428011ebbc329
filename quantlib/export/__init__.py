"""Files that another process, or another runtime, loads."""
