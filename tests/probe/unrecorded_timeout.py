"""Importing this makes the watchdog unable to store an event, as when no connection is free."""

from streams_app.processes import watchdog

watchdog._record = lambda *arguments: None
