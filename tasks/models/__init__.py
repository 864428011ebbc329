"""Model builders, one per library."""
