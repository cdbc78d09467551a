"""The Redis side of a consumer. Start reading at `intake.py`."""
