"""Publish until the ledger is as long as the file named on the command line allows."""

import random
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import django
from django.conf import settings
from django.db import DatabaseError, InterfaceError, connection, transaction
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Sum
from django.utils import timezone

KEYS, FEATURE_KEYS = 500, 40


class RolledBack(Exception):
    pass


def post_some(rng):
    from tests.chaos.streams import ledger
    from tests.ledger.models import Account, Committed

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


def use_features(rng):
    """Each key's events come under any tenant, and must keep their order all the same."""
    from streams_app import context
    from tests.chaos.features import MIXED
    from tests.ledger.models import Balance

    with suppress(RolledBack), transaction.atomic():
        key = rng.randrange(FEATURE_KEYS)
        balance, _ = Balance.objects.select_for_update().get_or_create(id=key)
        for _ in range(rng.randint(1, 4)):
            balance.last += 1
            (kind,) = rng.choices([*MIXED, "touched", "task"], [20, 20, 10, 10, 20, 1, 30, 30])
            poison = kind not in ("touched", "stubborn", "task") and rng.random() < 0.01
            with context(tenant=rng.choice([None, "acme", "zenith"])):
                publish_fact(kind, key, balance.last, poison, int(rng.random() < 0.03))
        balance.save()
        if rng.random() < 0.05:
            raise RolledBack


def publish_fact(kind, key, seq, poison=False, fails=0, secret="", **options):
    from streams_app.core.context import stamped
    from streams_app.outbox import write
    from tests.chaos.features import features
    from tests.chaos.tasks import note
    from tests.ledger.models import Committed

    facts = {"seq": seq, "token": uuid.uuid4().hex, "poison": poison}
    fact = Committed.objects.create(key=key, type=kind, erased=bool(secret), **facts)
    data = {**facts, "fails": fails, **({"address": secret} if secret else {})}
    if kind == "typed":  # As a producer does that still has the first version.
        message = write.new_message(kind, data, fact.token, key)
        write.store("default", features.options, stamped([message], {}))
    elif kind == "task":
        note.using(key=key, business_id=fact.token).enqueue(key, data)
    else:
        features.publish(kind, data, key=key, business_id=fact.token, **options)
    return fact


def delay_and_perhaps_cancel(rng):
    """It has a key to itself. The cancel comes at about the time when it is due."""
    from tests.chaos.features import features
    from tests.ledger.models import Committed

    with transaction.atomic():
        publish_fact("delayed", rng.randrange(10**6, 2**31), 1, delay=rng.uniform(0.05, 1))
    recent = Committed.objects.filter(type="delayed", cancelled=False).order_by("-id")[:3]
    fact = rng.choice(list(recent) or [None])
    with transaction.atomic():
        if fact and rng.random() < 0.5 and features.cancel("delayed", fact.token):
            Committed.objects.filter(id=fact.id).update(cancelled=True)


def repeat_old_facts():
    """They were applied long ago, so housekeeping compacts their rows while the repeats come."""
    from streams_app.consumer import dedup
    from streams_app.consumer.delivery import Delivery
    from streams_app.core.declarations import registry
    from streams_app.core.entries import Entry
    from streams_app.db import registration
    from streams_app.models import ProcessedEvent
    from streams_app.outbox import write
    from tests.chaos.streams import ledger

    registration.recall()
    groups = [group for group in registry.groups_of("ledger") if group.handler_for("posted")]
    long_ago = timezone.now() - timedelta(days=40)
    with transaction.atomic():
        MigrationRecorder(connection).migration_qs.update(applied=long_ago - timedelta(days=1))
        for n in range(30):
            data = {"seq": 1, "token": uuid.uuid4().hex, "poison": False, "fails": 0}
            fields = write.new_message("posted", data, data["token"], KEYS).to_fields()
            for group in groups:
                row = dedup.row_of(Delivery(group, Entry(-1, "1-0", fields)))._asdict()
                names = {"stream": "ledger", "group": group.stored_name}
                ProcessedEvent.objects.create(**row, **names, processed_at=long_ago)
            ledger.publish("posted", data, key=KEYS, business_id=data["token"], delay=n / 10)


def main(seed, allowance):
    from tests.ledger.models import Account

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
                if rng.random() < 0.6:
                    use_features(rng)
                if rng.random() < 0.1:
                    delay_and_perhaps_cancel(rng)
            else:
                time.sleep(0.05)
        except (DatabaseError, InterfaceError):
            connection.close()
            time.sleep(0.2)


if __name__ == "__main__":
    django.setup()
    main(sys.argv[1], Path(sys.argv[2]))
