"""What a handler may have to wait for. Start reading at `gate.py`."""
