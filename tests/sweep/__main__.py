"""`make sweep`. Narrow it down as in `python -m tests.sweep retry crash 40`."""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter

from tests.sweep.rig import FAULTS, Point, Rig
from tests.sweep.scenarios import SCENARIOS

# With each guarantee switched off: where to look, and the violation that must be found there.
SABOTAGE = {
    "dedup": ("plain", "death", "doubled"),
    "ordering": ("rival", "lost-reply", "out of order"),
    "recovery": ("plain", "flush", "lost"),
    "checkpoints": ("retry", "restore", "lost"),
    "durability": ("plain", "crash", "taken back"),
    "placement": ("reapply", "death", "out of order"),
}


def points_of(rig, scenarios, faults, seed):
    """In a seeded order. A run with no fault counts each scenario's steps."""
    points = []
    for name in scenarios:
        steps, violations = rig.run(Point(name))
        if not steps or (violations and not rig.sabotage):
            sys.exit(f"{name} fails without any fault: {violations}")
        points += [Point(name, fault, step) for fault in faults for step in range(1, steps + 1)]
    random.Random(seed).shuffle(points)
    return points


def sweep(arguments, job, results):
    """One job's share."""
    scenarios = [arguments.scenario] if arguments.scenario else SCENARIOS
    faults = [arguments.fault] if arguments.fault else FAULTS
    with Rig(arguments.sabotage, is_verbose=bool(arguments.step)) as rig:
        points = [Point(arguments.scenario, arguments.fault, arguments.step)]
        if not arguments.step:
            points = points_of(rig, scenarios, faults, arguments.seed)[: arguments.sample]
        for point in points[job :: arguments.jobs]:
            results.put((point, rig.run(point).violations))


def catch(name, seed, results):
    """Go on until the checker notices."""
    scenario, fault, expected = SABOTAGE[name]
    with Rig(name) as rig:
        points = points_of(rig, [scenario], [fault], seed)
        results.put(next((p for p in points if expected in rig.run(p).violations), None))


def in_processes(jobs):
    """Each has servers, and so Django settings, of its own. Yield what they put in their queue."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    processes = [context.Process(target=job, args=(*given, results)) for job, *given in jobs]
    for process in processes:
        process.start()
    try:
        while any(process.is_alive() for process in processes) or not results.empty():
            if results.empty():
                time.sleep(0.05)
            else:
                yield results.get()
    finally:
        for process in processes:
            process.terminate()
            process.join()
    if any(process.exitcode for process in processes):
        sys.exit("A job of the sweep has failed.")


def run_points(arguments):
    passed, failed, started = Counter(), 0, time.monotonic()
    jobs = [(sweep, arguments, job) for job in range(arguments.jobs)]
    for point, violations in in_processes(jobs):
        passed[point.scenario] += not violations
        if violations:
            failed += 1
            option = f" --sabotage {arguments.sabotage}" if arguments.sabotage else ""
            found = "; ".join(f"{kind}: {count}" for kind, count in violations.items())
            print(f"FAILED. {found}\n  {sys.executable} -m tests.sweep {point}{option}", flush=True)
        if (passed.total() + failed) % 500 == 0:
            print(f"{passed.total() + failed:,} points…", flush=True)
    print(", ".join(f"{name} {passed[name]:,}" for name in SCENARIOS if name in passed))
    seconds = time.monotonic() - started
    print(f"{passed.total():,} points passed and {failed:,} failed, in {seconds:.0f} s")
    return not failed


def run_sabotage(seed):
    caught = {}
    for name in SABOTAGE:
        (point,) = in_processes([(catch, name, seed)])
        caught[name] = point
        print(f"Without {name}: " + (f"{SABOTAGE[name][2]}, at {point}" if point else "NOT CAUGHT"))
    return all(caught.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("scenario", nargs="?", choices=SCENARIOS)
    add("fault", nargs="?", choices=FAULTS)
    add("step", nargs="?", type=int, help="Run only this point, and show its log.")
    add("--sample", type=int, help="Run only this many points.")
    add("--seed", type=int, default=1)
    add("--jobs", type=int, default=os.cpu_count())
    add("--sabotage", choices=SABOTAGE, default="", help="Switch this guarantee off.")
    add("--prove", action="store_true", help="Show that the sweep fails without each guarantee.")
    arguments = parser.parse_args()
    arguments.jobs = 1 if arguments.step else arguments.jobs
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or its servers would stay.
    return 0 if (run_sabotage(arguments.seed) if arguments.prove else run_points(arguments)) else 1


sys.exit(main())
