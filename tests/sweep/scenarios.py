"""Each scenario has some groups, what they promise, and a script.

In `publish`, an event is its key, a letter, and then what its handler is to do. See `Driver`.
A capital letter is a key of the tenant "big".
"""

from typing import NamedTuple

from tests.ledger.checker import Promise

POSTED = {"audited_types": ("posted",)}


class Scenario(NamedTuple):
    script: list[str]
    handler: dict = {}
    promises: tuple = (Promise("g", audit_counts_effects=True, **POSTED),)
    workers: int = 1
    concurrency: int = 1
    is_async: bool = False
    counts_start_up: bool = False
    is_task: bool = False
    """Then `handler` is the backend's OPTIONS."""
    is_foreign: bool = False
    """Its events come from another producer, so only Redis has them."""


SCENARIOS = {
    "plain": Scenario(
        ["publish a, b, a, a twice, b, a", "settle", "publish a, b", "settle"],
        counts_start_up=True,
    ),
    "retry": Scenario(["publish a, a fails, a, b", "work", "publish a", "settle"]),
    "dead-letter": Scenario(
        ["publish a stubborn, a, b poison, b", "settle", "mend", "replay", "settle"],
        {"max_attempts": 1},
    ),
    "reapply": Scenario(
        [
            "publish a, a, a stubborn, a",
            "settle",
            "mend",
            "reapply",
            "replay",
            "settle",
        ],
        {"max_attempts": 1},
        (Promise("g", may_repeat="TRUE", **POSTED),),
    ),
    "foreign-reapply": Scenario(
        ["prepare a, b, a, a", "reapply", "settle"],
        promises=(Promise("g", may_repeat="TRUE"),),
        is_foreign=True,
    ),
    "compaction": Scenario(
        ["prepare a, b", "repeat", "compact", "work", "publish a", "settle"],
        promises=(Promise("g", **POSTED),),
    ),
    "batch": Scenario(["publish a, b, a fails, b, a twice, c", "settle"], {"batch": 10}),
    "debounce": Scenario(
        ["publish a, a, b", "work", "publish a", "settle"],
        {"debounce": 3600},
        (Promise("g", may_skip=True, **POSTED),),
    ),
    "breaker": Scenario(
        [
            "prepare " + ", ".join(f"{key} down" for key in "abcdefghi"),
            "publish j down, k down, j",
            "work",
            "mend",
            "settle",
        ]
    ),
    "not-atomic": Scenario(
        ["publish a, a fails, a, b", "settle"],
        {"atomic": False},
        (Promise("g", may_repeat="TRUE", **POSTED),),
    ),
    "publishing": Scenario(
        ["publish a forward, a forward, b forward", "settle"],
        promises=(Promise("g", **POSTED), Promise("next")),
    ),
    "rival": Scenario(["publish a rival, a, b, a rival, b, a", "settle"], workers=2),
    "side-by-side": Scenario(
        ["publish a rival, b, a, b fails, a rival, b", "settle"], concurrency=2
    ),
    "async": Scenario(
        ["publish a, b fails, c, a, b, a twice", "settle"],
        {"atomic": False},
        (Promise("g", may_repeat="TRUE", **POSTED),),
        concurrency=3,
        is_async=True,
    ),
    "task": Scenario(
        ["publish a, a twice, b", "settle"],
        promises=(Promise("g", may_repeat="TRUE"),),
        is_task=True,
    ),
    "atomic-task": Scenario(
        ["publish a fails, a, b", "settle"],
        {"atomic": True, "max_attempts": 9},
        is_task=True,
    ),
    "tenants": Scenario(
        ["publish A, B, C, A, B, C, a", "settle"],
        {"atomic": False},
        (Promise("g", may_repeat="TRUE", **POSTED),),
        concurrency=2,
        is_async=True,
    ),
}
