"""Processes and their threads. Start reading at `supervisor.py`, then `worker.py`."""
