"""Publish until the ledger is as long as the file named on the command line allows."""

import random
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import django
from django.conf import settings
from django.db import DatabaseError, InterfaceError, connection, transaction
from django.db.models import Sum

KEYS = 500


class RolledBack(Exception):
    pass


def post_some(rng):
    from tests.chaos.models import Account, Committed
    from tests.chaos.streams import ledger

    # A few keys are far busier than the rest, so that workers do meet on them.
    keys = sorted({int(KEYS * rng.random() ** 2) for _ in range(rng.randint(1, 8))})
    if Path(settings.CHAOS_SKEWED).exists() and rng.random() < 0.95:
        keys = [0]
    with suppress(RolledBack), transaction.atomic():
        events, rows = [], []
        for account in Account.objects.filter(id__in=keys).order_by("id").select_for_update():
            for _ in range(rng.randint(1, 30 if keys == [0] else 4)):
                account.last += 1
                facts = {
                    "seq": account.last,
                    "token": uuid.uuid4().hex,
                    "poison": rng.random() < 0.001,
                    "pays": rng.random() < 0.03,
                }
                rows.append(Committed(key=account.id, **facts))
                data = {**facts, "fails": rng.choice([1, 2]) if rng.random() < 0.003 else 0}
                event = {
                    "type": "posted",
                    "data": data,
                    "key": account.id,
                    "business_id": facts["token"],
                }
                events += [event] * (2 if rng.random() < 0.02 and not facts["poison"] else 1)
                if facts["pays"]:  # Two reports of one fact. Under two keys, so that they race.
                    for kind in rng.sample(["paid", "settled"], 2):
                        events.append({**event, "type": kind, "key": f"{kind} {account.id}"})
            account.save()
        Committed.objects.bulk_create(rows)
        ledger.publish_many(events)
        if rng.random() < 0.05:
            raise RolledBack


def main(seed, allowance):
    from tests.chaos.models import Account

    rng = random.Random(seed)
    while True:
        try:
            total = Account.objects.aggregate(total=Sum("last"))["total"]
            if total is None:
                Account.objects.bulk_create(
                    (Account(id=key) for key in range(KEYS)), ignore_conflicts=True
                )
            elif total < int(allowance.read_text()):
                post_some(rng)
            else:
                time.sleep(0.05)
        except (DatabaseError, InterfaceError):
            connection.close()
            time.sleep(0.2)


if __name__ == "__main__":
    django.setup()
    main(sys.argv[1], Path(sys.argv[2]))
