"""The encoders are built by hand for speed. Stored hashes rely on their matching `json.dumps`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streams_app import InvalidEvent
from streams_app.core.jsontext import canonical_json, encode_json

pytestmark = pytest.mark.once

SCALARS = st.none() | st.booleans() | st.integers() | st.text()
SCALARS |= st.floats(allow_nan=False, allow_infinity=False)
DATA = st.recursive(SCALARS, lambda one: st.lists(one) | st.dictionaries(st.text(), one))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(DATA)
def test_the_text_is_that_of_the_standard_library(data):
    assert encode_json(data) == json.dumps(data, separators=(",", ":"))
    assert canonical_json(data) == json.dumps(data, separators=(",", ":"), sort_keys=True)


def test_a_refusal_does_not_affect_the_next_call():
    data = {"items": []}
    data["items"].append(data)
    with pytest.raises(InvalidEvent, match="Circular"):
        encode_json(data)
    data["items"].clear()
    assert encode_json(data) == '{"items":[]}'
