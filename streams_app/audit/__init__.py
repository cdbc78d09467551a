"""Show that every event in the outbox has reached every group. Start reading at `ledger.py`."""
