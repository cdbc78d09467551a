import pytest

from tests.chaos.faults import FAULTS
from tests.chaos.run import run


@pytest.mark.once
@pytest.mark.timeout(400)
def test_a_short_seeded_run_with_every_kind_of_fault():
    result = run(events=4000, fault_count=len(FAULTS), seed=2)
    found = {kind: count for kind, count in result.violations.items() if count}
    assert result.clean, f"{found} {result.surprises}; the logs are in {result.logs}"
    assert len(result.violations) == 9
