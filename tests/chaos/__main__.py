"""`make chaos`. Name runs to choose them, as in `python -m tests.chaos cluster --seed 7`."""

import argparse
import signal
import sys
from functools import partial

from tests.chaos.faults import FAULTS
from tests.chaos.outage import run_outage
from tests.chaos.run import run

SHORT = {"events": 10_000, "fault_count": len(FAULTS)}
SABOTAGED = {"events": 4000, "fault_count": 0}
LOSSES = ["SIGSTOP a worker", "flush Redis", "make handlers fail", "flush Redis", "roll Redis back"]
RESTORES = ["SIGSTOP a worker", "restore PostgreSQL", "promote a replica"]
GOING_BACK = ["take both back", "promote a replica", "roll Redis back", "take both back"]
CRASHES = {**SABOTAGED, "only": ["crash in a backlog"] * 8}
# Each run's options, and the violation that it must show.
RUNS = {
    "single": ({"events": 30_000, "fault_count": 2 * len(FAULTS)}, None),
    "sentinel": ({**SHORT, "topology": "sentinel"}, None),
    "cluster": ({**SHORT, "topology": "cluster"}, None),
    "crashes": (CRASHES, None),
    "going-back": ({**SABOTAGED, "only": GOING_BACK * 3}, None),
    "outage": ({"events": 200, "keys": 50, "outage": 45}, None),
    "no-dedup": ({**SABOTAGED, "only": LOSSES, "sabotage": "dedup"}, "doubled"),
    "no-ordering": ({**SABOTAGED, "only": LOSSES, "sabotage": "ordering"}, "out of order"),
    "no-recovery": ({**SABOTAGED, "only": LOSSES, "sabotage": "recovery"}, "lost"),
    "no-rewind": ({**SABOTAGED, "only": RESTORES, "sabotage": "checkpoints"}, "lost"),
    "long": ({"events": 1_000_000, "fault_count": 1000, "more_quick": 4, "timers": {}}, None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(RUNS))
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.runs) - RUNS.keys():
        parser.error(f"unknown run {unknown.pop()!r}; choose from {', '.join(RUNS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or its servers would stay.
    lines, passed = [], True
    for name in arguments.runs or [name for name in RUNS if name != "long"]:
        options, expected = RUNS[name]
        print(f"== {name}, seed {arguments.seed}", flush=True)
        start = run_outage if name == "outage" else partial(run, seed=arguments.seed)
        result = start(**options, say=partial(print, flush=True))
        good = result.violations[expected] > 0 if expected else result.clean
        good &= expected != "lost" or not result.violations["audit disagreements"]
        passed &= good
        recoveries = "".join(f"{count:,} {kind}, " for kind, count in result.recoveries.items())
        counts = ", ".join(f"{count:,} {kind}" for kind, count in result.violations.items())
        verdict = (
            ("caught" if expected else "passed") if good else f"FAILED (logs in {result.logs})"
        )
        lines.append(
            f"{name}: {verdict}. {result.events:,} events, {result.faults} faults, "
            f"{recoveries}{result.seconds:.0f} s\n    {counts}"
            + "".join(f"\n    {surprise}" for surprise in result.surprises)
        )
        print(lines[-1], flush=True)
    print("\n== Summary", *lines, sep="\n")
    return 0 if passed else 1


sys.exit(main())
