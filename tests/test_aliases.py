"""`publish` without `using`, in a project with several databases."""

from contextlib import suppress

import pytest
from django.db import transaction
from django.db.transaction import TransactionManagementError

from streams_app import Stream
from streams_app.models import OutboxEvent, ScheduledEvent


def counts():
    return [OutboxEvent.objects.using(alias).count() for alias in ("default", "other")]


def test_it_joins_the_one_transaction_that_is_open(world):
    stream = world.declare()
    with suppress(KeyError), transaction.atomic(using="other"):
        stream.publish("t", {"n": 0})
        raise KeyError
    assert counts() == [0, 0]
    with transaction.atomic(using="other"):
        stream.publish_many([{"type": "t", "data": {"n": 1}}])
    world.burst()
    assert (counts(), world.effects()) == ([0, 1], [1])


def test_it_prefers_the_usual_alias_if_that_has_a_transaction_too(world):
    with transaction.atomic(), transaction.atomic(using="other"):
        Stream("s").publish("t", {})
    assert counts() == [1, 0]


@pytest.mark.django_db(databases="__all__")
def test_a_test_cases_own_transactions_do_not_count():
    with transaction.atomic(using="other"):
        Stream("s").publish("t", {})
    assert counts() == [0, 1]


def test_it_raises_if_that_database_has_no_outbox(world, settings):
    settings.DATABASE_ROUTERS = ["tests.probe.replica.ReadFromOther"]
    vars(transaction.get_connection("other")).pop("streams_has_outbox", None)
    with transaction.atomic(using="other"):
        with pytest.raises(TransactionManagementError, match=r"'other'.*using="):
            Stream("s").publish("t", {})
        Stream("s").publish("t", {}, using="default")
    assert counts() == [1, 0]


def test_cancel_finds_the_event_but_never_outlives_a_rollback(world):
    stream = Stream("s")
    with transaction.atomic(using="other"):
        stream.publish("t", {}, business_id="b", delay=60)
    with pytest.raises(TransactionManagementError), transaction.atomic():
        stream.cancel("t", "b")
    assert stream.cancel("t", "b")
    assert not ScheduledEvent.objects.using("other").exists()
