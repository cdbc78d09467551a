import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.run import run


@pytest.mark.once
@pytest.mark.timeout(400)
def test_a_short_seeded_run_with_every_kind_of_fault():
    result = run(events=4000, fault_count=len(FAULTS), seed=2)
    assert result.clean, result
    assert len(result.violations) == 9
