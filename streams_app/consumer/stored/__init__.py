"""The only code that changes stored events. Start reading at `transitions.py`."""
