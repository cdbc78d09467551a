"""Timing that contenders share."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any


def seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def middle_rate(times: list[float]) -> float:
    """Events a second, leaving out the first and the last tenth."""
    first, last = len(times) // 10, len(times) * 9 // 10
    return (last - first) / (times[last] - times[first])


def long_call(business_id: str) -> float:
    """Its seconds, from 2 to 20."""
    return 2 + 18 * int(business_id[:8], 16) / 2**32


def single_rows(models: dict[str, Any], count: int) -> dict[str, float]:
    """The median milliseconds of each `create()`, `save()` and `delete()`.

    The models take turns, so that a noisy moment hits them all alike.
    """
    times = defaultdict(list)
    for _ in range(count // 20):
        for name, model in models.items():
            accounts: list[Any] = []
            for _ in range(20):
                create = partial(lambda m, kept: kept.append(m.objects.create()), model, accounts)
                times[f"{name} create"].append(seconds(create))
            for account in accounts:
                account.balance += 1
                times[f"{name} save"].append(seconds(account.save))
            times[f"{name} delete"] += [seconds(account.delete) for account in accounts]
    return {name: statistics.median(values) * 1000 for name, values in times.items()}
