import json
from datetime import datetime
from typing import ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from streams_app.conf import get_settings
from streams_app.core import clock
from streams_app.core.entries import position_instant, to_entry_id
from streams_app.core.message import Context, Message, Stored
from streams_app.models.fields import InstantField, tenant_field


class OutboxEvent(models.Model):
    """An event, written in the transaction that caused it."""

    class State(models.IntegerChoices):
        # The relay finds its work with `state < SENT`.
        LOST = 1, _("to be resent")
        UNSENT = 2, _("unsent")
        SCHEDULED = 3, _("scheduled")
        SENT = 4, _("sent")
        CANCELLED = 5, _("cancelled")
        ERASED = 6, _("erased")

    id = models.BigAutoField(primary_key=True)
    event_id = models.CharField(_("event ID"), max_length=36)
    stream = models.CharField(_("stream"), max_length=120)
    type = models.CharField(_("type"), max_length=255)
    key = models.CharField(_("key"), max_length=255)
    business_id = models.CharField(_("business ID"), max_length=512)
    time = InstantField(_("time"))
    created_at = InstantField(_("published"))
    data = models.TextField(_("data"))
    previous = models.TextField(_("previous values"), blank=True)
    traceparent = models.CharField(max_length=255, blank=True)
    # These three allow NULL so that adding them rewrites no table.
    attributes = models.TextField(null=True)  # noqa: DJ001
    tenant = tenant_field()
    correlation_hash = models.BigIntegerField(null=True)
    key_hash = models.BigIntegerField()
    business_hash = models.BigIntegerField()
    # What the producer declared, for a relay that does not know the stream.
    partitions = models.SmallIntegerField(default=1)

    state = models.SmallIntegerField(_("state"), choices=State, default=State.UNSENT)
    partition = models.SmallIntegerField(default=0)
    # The row's place among those in its state, so that one index serves every state: the packed
    # entry ID when sent, `first_position` when lost, the due time when scheduled, otherwise 0.
    position = models.BigIntegerField(default=0)
    first_position = models.BigIntegerField(null=True)
    lost_position = models.BigIntegerField(null=True)
    # Lost while later entries survived, so a resend alone would come too late to keep its order.
    displaced = models.BooleanField(null=True)

    class Meta:
        verbose_name = _("outbox event")
        verbose_name_plural = _("outbox events")
        default_permissions = ("view",)
        indexes = (
            models.Index(
                fields=["state", "stream", "partition", "position", "id"],
                name="streams_outbox_line",
            ),
            models.Index(fields=["key_hash"], name="streams_outbox_key"),
            models.Index(fields=["business_hash"], name="streams_outbox_business"),
            models.Index(fields=["correlation_hash"], name="streams_outbox_chain"),
        )

    def __str__(self) -> str:
        return f"{self.type} {self.business_id}"

    @property
    def entry_id(self) -> str | None:
        return to_entry_id(self.position) if self.state == self.State.SENT else None

    @property
    def sent_at(self) -> datetime | None:
        if self.first_position is None:
            return None
        return clock.to_datetime(position_instant(self.first_position))

    def to_context(self) -> Context:
        return Context.of(json.loads(self.attributes or "{}"), self.traceparent)

    def to_message(self) -> Message:
        return Stored(
            self.event_id,
            self.type,
            self.key,
            self.business_id,
            clock.to_instant(self.time),
            self.data,
            self.previous,
            self.traceparent,
            self.attributes or "",
        ).to_message(get_settings().source)


class ScheduledManager(models.Manager["ScheduledEvent"]):
    def get_queryset(self) -> "models.QuerySet[ScheduledEvent]":
        return super().get_queryset().filter(state=OutboxEvent.State.SCHEDULED)


class ScheduledEvent(OutboxEvent):
    objects: ClassVar[ScheduledManager] = ScheduledManager()

    class Meta:
        proxy = True
        verbose_name = _("scheduled event")
        verbose_name_plural = _("scheduled events")
        default_permissions = ("view",)
        permissions = (
            ("run_scheduledevent", "Can send a scheduled event now"),
            ("cancel_scheduledevent", "Can cancel a scheduled event"),
        )


class PartitionCursor(models.Model):
    """This outbox's progress on one Redis key."""

    id = models.BigAutoField(primary_key=True)
    stream = models.CharField(max_length=120)
    partition = models.SmallIntegerField()
    # Every known group has acknowledged this outbox's entries up to here.
    acked_through = models.BigIntegerField(default=0, db_column="mark")
    # The partition count under which the key was last written, and so the one now in force
    # for the cursor with the highest `generation`.
    partitions = models.SmallIntegerField()
    generation = models.IntegerField(default=0)
    # The highest position on any of the stream's keys when that count came into force.
    starts_after = models.BigIntegerField(null=True)
    has_displaced = models.BooleanField(default=False)
    # Up to this position, an entry has no row because housekeeping deleted it.
    pruned_through = models.BigIntegerField(null=True)

    class Meta:
        db_table = "streams_app_lane"
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=["stream", "partition"], name="streams_lane_unique"),
        )

    def __str__(self) -> str:
        return f"{self.stream} partition {self.partition}"

    @property
    def alias(self) -> str:
        assert self._state.db is not None
        return self._state.db


class ErasedRange(models.Model):
    """Entries that may share a node of Redis's with an erased one, and so keep its bytes there."""

    id = models.BigAutoField(primary_key=True)
    stream = models.CharField(max_length=120)
    partition = models.SmallIntegerField()
    first_id = models.CharField(max_length=41)
    last_id = models.CharField(max_length=41)
    # It was in the stream's last node, which later entries may have joined.
    is_open = models.BooleanField()
    erased_at = InstantField()
    # The run of Redis that has let go of them. A restart or a failover may bring them back.
    freed_in = models.CharField(max_length=64, default="")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.first_id} to {self.last_id}"


class Backfill(models.Model):
    """The cursor of a backfill that has not finished."""

    id = models.BigAutoField(primary_key=True)
    identity = models.BigIntegerField(unique=True)
    # The last primary key that was published, as JSON.
    after = models.TextField(blank=True)
    published = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"after {self.after}"


class ScheduleState(models.Model):
    """How far a schedule has come."""

    id = models.BigAutoField(primary_key=True)
    identity = models.BigIntegerField(unique=True)
    # No tick up to here is owed.
    published_through = models.BigIntegerField()
    # The latest tick, or the time at which an operator had it run.
    last_run = models.BigIntegerField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"through {self.published_through}"
