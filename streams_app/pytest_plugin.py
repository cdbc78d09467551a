"""Loaded by pytest through an entry point, before Django is set up."""

from types import ModuleType

import pytest


@pytest.fixture
def streams(db: None) -> ModuleType:
    """`streams_app.testing`, with database access."""
    from streams_app import testing

    return testing
