"""Take events from Redis to a committed outcome. Start reading at `dispatcher.py`."""
