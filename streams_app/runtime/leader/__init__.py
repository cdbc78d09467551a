"""What only one process at a time does."""
