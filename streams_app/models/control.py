"""Who consumes what, who is alive, and what has happened lately."""

from datetime import datetime, timedelta
from typing import Any

from django.db import models
from django.utils.translation import gettext_lazy as _

from streams_app.models.fields import InstantField, tenant_field


class _NoRows(models.Manager[Any]):
    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class _NotInFixtures(models.Model):
    """In another database, such a row would make that one pass for this one."""

    dumped = _NoRows()  # `dumpdata` reads the first manager.
    objects = models.Manager()

    class Meta:
        abstract = True

    def _save_table(self, raw: bool = False, *args: Any, **kwargs: Any) -> bool:
        """`loaddata` goes past `save_base`. Its file may be from `dumpdata --all`, or older."""
        return raw or super()._save_table(raw, *args, **kwargs)  # type: ignore[misc]


class DatabaseToken(_NotInFixtures):
    """One row, whose random token marks this database's entries and groups in Redis."""

    id = models.BigAutoField(primary_key=True)
    token = models.CharField(max_length=12)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.token


class StreamRecord(models.Model):
    id = models.BigAutoField(primary_key=True)
    name = models.CharField(max_length=120, unique=True)
    keep = models.BigIntegerField()
    max_age = models.FloatField(null=True)
    # Every key the stream has ever had. Workers serve them all, whatever their own code declares.
    was_unpartitioned = models.BooleanField(default=False)
    most_partitions = models.SmallIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class GroupRecord(models.Model):
    """A group that needs the stream's entries, even while Redis has forgotten it."""

    id = models.BigAutoField(primary_key=True)
    identity = models.BigIntegerField(unique=True)
    stream = models.CharField(max_length=120)
    name = models.TextField()
    # NULL for a group of another service, which was only seen in Redis.
    registered_at = InstantField(null=True)
    subscriptions = models.JSONField(default=list)
    earlier_subscriptions = models.JSONField(default=list)
    paused = models.BooleanField(default=False)
    # `name` never changes. These are the names that the code has given the group since.
    later_names = models.JSONField(null=True)
    # For each subscription, the time from which the audit holds the group to it.
    subscribed_at = models.JSONField(null=True)
    # Each `once_per` handler that the group has had, with the name that its values are filed under.
    once_per_scopes = models.JSONField(null=True)
    # With `start="new"`: each outbox's last row when the group began, by its database's token.
    starts_after = models.JSONField(null=True)
    # What the names of its key queues are made of: "key", "tenant" (and key), or "event". It is
    # "moving" while they change from one to another.
    queued_by = models.CharField(max_length=6, null=True)  # noqa: DJ001

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.stream}/{self.name}"


class HandlerState(models.Model):
    """What workers share about a handler and a destination: a breaker, and the latest start."""

    id = models.BigAutoField(primary_key=True)
    identity = models.BigIntegerField(unique=True)
    stream = models.CharField(max_length=120)
    group = models.CharField(max_length=100)
    handler = models.CharField(max_length=255)
    handler_identity = models.BigIntegerField(null=True)
    # As it may be shown. NULL for events that have none.
    destination = models.CharField(max_length=255, null=True)  # noqa: DJ001
    started_at = InstantField(default=0)
    # Whether events may be parked for these.
    breaker_holds = models.BooleanField(null=True)
    rate_holds = models.BooleanField(null=True)

    # The hashes of the keys that have failed since the last success.
    failed_keys = models.JSONField(default=list)
    opened_at = InstantField(null=True)
    error = models.TextField(blank=True)
    probes = models.IntegerField(default=0)
    next_probe_at = InstantField(default=0)

    now: datetime
    """The database's clock when the row was read."""

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.handler

    def probe_in(self, seconds: float) -> None:
        self.next_probe_at = self.now + timedelta(seconds=seconds)


class Lease(_NotInFixtures):
    """A worker's hold on its name, or a relay's on this database's outbox."""

    id = models.BigAutoField(primary_key=True)
    name = models.CharField(max_length=120, unique=True)
    token = models.CharField(max_length=32)
    machine = models.CharField(max_length=255)
    pid = models.BigIntegerField()
    expires_at = InstantField()
    # A worker's groups, each as [stream, group, subscriptions, queued_by]; or the streams that a
    # relay cannot send, each as [stream, error, since].
    serves = models.JSONField(default=list)
    # A worker's calls in flight, each as [stream, group, count].
    calls = models.JSONField(null=True)
    # The relay's: no outbox row up to this ID is unsent, or can still commit.
    sent_through = models.BigIntegerField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class Tally(models.Model):
    """A counter: how often something happened in a minute. Readers add up repeated rows."""

    id = models.BigAutoField(primary_key=True)
    minute = models.BigIntegerField(db_index=True)
    stream = models.CharField(max_length=120)
    group = models.CharField(max_length=100, blank=True)
    outcome = models.CharField(max_length=20)
    # Only for events of a type that no group handles.
    type = models.CharField(max_length=255, null=True)  # noqa: DJ001
    count = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.stream}/{self.group} {self.outcome}"


class HandlerPeriod(models.Model):
    """What a handler did in some minutes. Readers add up the rows of one period."""

    id = models.BigAutoField(primary_key=True)
    group_identity = models.BigIntegerField()
    # Empty in the rows that have the group's backlog.
    handler = models.CharField(max_length=255)
    minute = models.BigIntegerField()
    # How many minutes it was merged to. 0 for what one worker has saved at once.
    minutes = models.SmallIntegerField(default=0)
    done = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    calls = models.BigIntegerField(default=0)
    # The seconds of the calls that ended; and of all calls, as seen while they were in flight.
    seconds = models.FloatField(default=0)
    busy = models.FloatField(default=0)
    backlog = models.BigIntegerField(default=0)
    # See `core/histograms.py`.
    run_times = models.TextField(default="")
    waits = models.TextField(default="")
    # The event of the slowest call, named so that an erasure has nothing to remove.
    slowest = models.FloatField(default=0)
    slowest_event_id = models.CharField(max_length=255, default="")
    slowest_key_hash = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=["group_identity", "minute"], name="streams_period_group"),
            models.Index(fields=["minutes", "minute"], name="streams_period_age"),
        )

    def __str__(self) -> str:
        return f"{self.handler} at {self.minute}"


class OperatorAction(models.Model):
    id = models.BigAutoField(primary_key=True)
    time = InstantField(_("time"))
    actor = models.CharField(_("who"), max_length=255)
    action = models.CharField(_("action"), max_length=40)
    count = models.BigIntegerField(_("events"))
    detail = models.TextField(_("detail"), blank=True)

    class Meta:
        verbose_name = _("operator action")
        verbose_name_plural = _("operator actions")
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self.actor}: {self.action}"


class ActionSubject(models.Model):
    """An event that an operator action changed."""

    id = models.BigAutoField(primary_key=True)
    action_id = models.BigIntegerField(db_index=True)
    stream = models.CharField(max_length=120)
    group = models.TextField(blank=True)
    type = models.CharField(max_length=255, blank=True)
    business_id = models.CharField(max_length=512, blank=True)
    cause = models.CharField(max_length=255, blank=True)
    tenant = tenant_field()
    # A failed event's identity, or a scheduled event's ID.
    reference = models.CharField(max_length=36)
    business_hash = models.BigIntegerField(db_index=True)
    key_hash = models.BigIntegerField(db_index=True)

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=["reference"], name="streams_subject_reference"),)

    def __str__(self) -> str:
        return f"{self.type} {self.business_id}"
