"""One fault at every round trip of a few short scenarios. Start reading at `scenarios.py`."""
