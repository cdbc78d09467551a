import resource
import statistics
import time
from itertools import islice
from typing import Any

from django.db.models import F

from benchmarks import work
from benchmarks.models import PlainAccount, TrackedAccount
from benchmarks.streams import stream
from streams_app import Stream


def _arguments(data: work.Data) -> dict[str, Any]:
    return {"type": "happened", "data": data, "business_id": data["id"], "key": data["key"]}


def _publish(data: work.Data) -> None:
    stream.publish("happened", data, business_id=data["id"], key=data["key"])


def publish(count: int) -> float:
    return work.time_transactions(count, _publish)


def publish_steadily(count: int) -> list[float]:
    return work.commit_times(count, _publish)


def publish_one(key: int) -> None:
    _publish(next(work.events(1)) | {"key": key})


def publish_trouble() -> None:
    Stream("trouble").publish("happened", {}, delay=2)


def fill_outbox(count: int, keys: int = 10_000) -> None:
    events = work.events(count, keys)
    while chunk := list(islice(events, 5000)):
        stream.publish_many(map(_arguments, chunk))


def tracking(rows: int) -> dict[str, float]:
    costs = {}
    for name, model in (("plain", PlainAccount), ("tracked", TrackedAccount)):
        for _ in range(rows // 1000):
            model.objects.bulk_create(model() for _ in range(1000))
        account, times = model.objects.earliest("id"), []
        for _ in range(500):
            account.balance += 1
            started = time.perf_counter()
            account.save()
            times.append(time.perf_counter() - started)
        costs[f"{name} save"] = statistics.median(times) * 1000
        memory, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        model.objects.update(balance=F("balance") + 1)
        costs[f"{name} update"] = time.perf_counter() - started
    costs["update memory"] = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024
    return costs


def admin_pages(paths: list[str]) -> dict[str, float]:
    from django.contrib.auth.models import User
    from django.test import Client

    client, seconds = Client(), {}
    client.force_login(
        User.objects.get_or_create(username="a", is_staff=True, is_superuser=True)[0]
    )
    for path in [paths[0], *paths]:  # The first request also compiles the templates.
        started = time.perf_counter()
        response = client.get(f"/admin/streams_app/{path}")
        seconds[path] = time.perf_counter() - started
        assert response.status_code == 200, path
    return seconds
