"""`make bench`. Name measures to choose them, as in `python -m benchmarks consuming --rounds 1`."""

import argparse
from collections import defaultdict
from functools import cache

from benchmarks import report
from benchmarks.measures import MEASURES
from benchmarks.rig import ROOT, Rig, install_peers
from tools.database_servers import PostgreSQL
from tools.redis_servers import RedisServer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - MEASURES.keys():
        parser.error(f"unknown measure {unknown.pop()!r}; choose from {', '.join(MEASURES)}")
    install_peers()
    rounds: report.Rounds = defaultdict(list)
    with PostgreSQL(durable=True) as postgres, RedisServer() as redis:

        @cache
        def rigs(name: str) -> Rig:
            return Rig(postgres, redis, name)

        # Every round runs every contender, so that a noisy minute hits them all alike.
        for round_number in range(1, arguments.rounds + 1):
            for name in arguments.measures or MEASURES:
                for figure, value in MEASURES[name](rigs):
                    rounds[figure].append(value)
                    print(f"round {round_number}: {figure} {report.number(value)}", flush=True)
    print(f"\n{report.tables(rounds)}")
    if not arguments.measures:
        chart = ROOT / "build" / "performance.svg"
        chart.parent.mkdir(exist_ok=True)
        chart.write_text(report.chart(rounds))
        print(f"\nThe chart is in {chart.relative_to(ROOT)}.")


main()
