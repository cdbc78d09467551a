"""Test helpers. They need a database but no Redis, and run the worker's own code."""

from streams_app.testing.assertions import assert_not_published, assert_published, published
from streams_app.testing.draining import Drained, Outcome, deliver_entry, drain

__all__ = [
    "Drained",
    "Outcome",
    "assert_not_published",
    "assert_published",
    "deliver_entry",
    "drain",
    "published",
]
