import json
from enum import StrEnum
from typing import Any, ClassVar

from django.db import models
from django.db.models import Q
from django.db.models.expressions import RawSQL
from django.utils.translation import gettext_lazy as _

from streams_app.core.codec import load_fields, secrets_of
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry
from streams_app.core.masking import Secrets
from streams_app.models.fields import InstantField, tenant_field


class ProcessedEvent(models.Model):
    """Proof that a group applied a business ID, committed with the handler's own writes."""

    id = models.BigAutoField(primary_key=True)
    stream = models.CharField(_("stream"), max_length=120)
    group = models.CharField(_("group"), max_length=100)
    type = models.CharField(_("type"), max_length=255)
    business_id = models.CharField(_("business ID"), max_length=512)
    event_id = models.CharField(_("event ID"), max_length=255)
    processed_at = InstantField(_("processed"))
    # 0 for an event that was skipped by `debounce`.
    attempt = models.IntegerField(_("attempt"), default=1)
    # Together, 128 bits over (stream, group, type, business ID). The first also serves searches.
    business_hash = models.BigIntegerField()
    scope_hash = models.BigIntegerField()
    data_hash = models.BigIntegerField()
    key_hash = models.BigIntegerField()
    generated_id = models.BooleanField()
    # These allow NULL so that adding them rewrites no table.
    tenant = tenant_field()
    # The version of the data behind `data_hash`.
    version = models.IntegerField(null=True)
    # The start of the error of the attempt before. Its stored event is gone by now.
    earlier_error = models.CharField(max_length=200, null=True)  # noqa: DJ001

    class Meta:
        verbose_name = _("processed event")
        verbose_name_plural = _("processed events")
        default_permissions = ("view",)
        constraints = (
            models.UniqueConstraint(
                fields=["business_hash", "scope_hash"], name="streams_processed_once"
            ),
        )
        indexes = (
            models.Index(
                fields=["stream", "generated_id", "processed_at"], name="streams_processed_age"
            ),
            models.Index(fields=["key_hash"], name="streams_processed_key"),
        )

    def __str__(self) -> str:
        return f"{self.type} {self.business_id}"


class CompactedEvent(models.Model):
    """What stays of an old `ProcessedEvent`: enough to recognise a repeat of its business ID."""

    pk = models.CompositePrimaryKey("business_hash", "scope_hash")
    # The widest come first, so that PostgreSQL adds no padding.
    business_hash = models.BigIntegerField()
    scope_hash = models.BigIntegerField()
    data_hash = models.BigIntegerField()
    processed_at = InstantField()
    attempt = models.IntegerField()
    version = models.IntegerField(null=True)
    stream = models.CharField(max_length=120)
    group = models.CharField(max_length=100)
    type = models.CharField(max_length=255)
    tenant = tenant_field()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=["stream", "processed_at"], name="streams_compacted_age"),)

    def __str__(self) -> str:
        return f"{self.type} {self.business_hash}"


COMPACTED_FIELDS = [field.name for field in CompactedEvent._meta.concrete_fields]


class Phase(StrEnum):
    """Where a stored event stands. `consumer/stored/transitions.py` has the ways between these."""

    QUEUED = "queued"
    SCHEDULED = "scheduled"
    PARKED = "parked"
    CLAIMED = "claimed"
    DEAD = "dead"
    RESOLVED = "resolved"
    DISCARDED = "discarded"


PHASE_SQL = (
    "CASE WHEN state <> 'waiting' THEN state WHEN claim_expires_at IS NOT NULL THEN 'claimed' "
    "WHEN parked_for IS NOT NULL THEN 'parked' WHEN due_at IS NULL THEN 'queued' "
    "ELSE 'scheduled' END"
)


def in_phase(*phases: Phase) -> Q:
    """No index fits this, so stale statistics cannot send a query through every waiting row."""
    names = ", ".join(f"'{phase}'" for phase in phases)
    return Q(RawSQL(f"{PHASE_SQL} IN ({names})", (), output_field=models.BooleanField()))


class StoredEvent(models.Model):
    """An event that a group has taken out of Redis without applying it.

    Only `consumer/stored/` changes these rows.
    """

    class State(models.TextChoices):
        WAITING = "waiting", _("waiting")
        DEAD = "dead", _("dead letter")
        RESOLVED = "resolved", _("replayed")
        DISCARDED = "discarded", _("discarded")

    class ClaimKind(models.TextChoices):
        NONE = ""
        SHARED = "shared"
        ALONE = "alone"
        DEAD_LETTERING = "burying"

    class Wait(models.TextChoices):
        SNOOZE = "snooze"
        DEBOUNCE = "debounce"
        RATE = "rate"
        BREAKER = "breaker"
        NEWER_WORKER = "newer"
        # Chosen to probe its breaker; or let through one that had opened for bad events only.
        PROBE = "probe"
        TRIAL = "trial"

    class Requeued(models.TextChoices):
        """What to do if later events of its key turn out to have been applied."""

        UNLESS_OVERTAKEN = "in order"
        REAPPLY_LATER_ONES = "reapply"
        OUT_OF_ORDER = "anyway"

    id = models.BigAutoField(primary_key=True)
    identity = models.CharField(max_length=32)
    stream = models.CharField(_("stream"), max_length=120)
    group = models.CharField(_("group"), max_length=100)
    event_id = models.CharField(_("event ID"), max_length=255, blank=True)
    type = models.CharField(_("type"), max_length=255, blank=True)
    key = models.CharField(_("key"), max_length=255, blank=True)
    business_id = models.CharField(_("business ID"), max_length=512, blank=True)
    key_hash = models.BigIntegerField()
    business_hash = models.BigIntegerField()
    partition = models.SmallIntegerField()
    entry_id = models.CharField(_("entry"), max_length=41)
    fields = models.TextField()
    edited_fields = models.TextField(blank=True)
    created_at = InstantField(_("stored"))
    updated_at = InstantField(_("last change"))

    state = models.CharField(_("state"), max_length=9, choices=State)
    # Raised by every claim and decision, so that a stale worker's writes match nothing.
    version = models.IntegerField(default=0)
    # Below, NULL is allowed wherever a migration added a column, so that no table was rewritten.
    tenant = tenant_field()
    # As it may be shown, if its handler names destinations.
    destination = models.CharField(max_length=255, null=True)  # noqa: DJ001
    # Its tenant and destination as one number. See `consumer/turns.py`.
    turn = models.BigIntegerField(null=True)

    # The rows of one group and key form a key queue, and run in the order of `place` and ID.
    queue = models.BigIntegerField(db_column="home_line")
    # The same while the row holds its place, and NULL once it has left.
    active_queue = models.BigIntegerField(null=True, db_column="line")
    # 0 at the end of the queue. Negative for a row that was put back ahead of others.
    place = models.BigIntegerField(default=0, db_default=0)

    # A waiting row has at most one of these three. With none, it is behind another row.
    due_at = InstantField(_("next attempt"), null=True)
    parked_for = models.BigIntegerField(null=True)
    claim_expires_at = InstantField(null=True)
    # These two outlast a claim that expires, which shows that its process died.
    claimed_by = models.CharField(max_length=120, null=True)  # noqa: DJ001
    claim_kind = models.CharField(max_length=7, choices=ClaimKind, blank=True, db_column="run")
    # The consumer that has in flight the entry of which this is a copy.
    copy_of = models.CharField(max_length=120, blank=True, db_column="owner")
    waits_for = models.CharField(max_length=8, choices=Wait, null=True)  # noqa: DJ001
    # Since when it should have run, if that is not since it was stored.
    waiting_since = InstantField(null=True)

    attempts = models.IntegerField(_("attempts"), default=0)
    snoozes = models.IntegerField(_("snoozes"), null=True)
    # Above 0, the event is a suspect and runs in a process of its own.
    crashes = models.IntegerField(default=0)
    # Its last failure was a `Retry`, which does not keep it out of batches.
    asked_to_retry = models.BooleanField(null=True)
    # It had to wait as part of a split batch of this size, and must not join a larger one.
    batch_limit = models.IntegerField(null=True)

    first_dead_at = InstantField(null=True)
    # The ID of the newest dedup row at that moment.
    applied_through = models.BigIntegerField(null=True)
    decided_by = models.CharField(max_length=255, blank=True)
    apply_anyway = models.BooleanField(default=False)
    # Replayed after it had let go of its key, and only if nothing has overtaken it.
    unless_overtaken = models.BooleanField(null=True)
    # It came back from the outbox, and is yet to be compared with what its key has applied.
    requeued = models.CharField(max_length=8, choices=Requeued, null=True)  # noqa: DJ001
    # An operator lets it follow later events of its key. The row then stays, to tell the audit.
    may_be_late = models.BooleanField(null=True)

    cause = models.CharField(_("cause"), max_length=255, blank=True)
    error = models.TextField(_("error"), blank=True)
    traceback = models.TextField(_("traceback"), blank=True)
    history = models.TextField(default="[]")

    class Meta:
        db_table = "streams_app_failedevent"
        default_permissions = ()
        constraints = (models.UniqueConstraint(fields=["identity"], name="streams_failed_once"),)
        indexes = (
            models.Index(fields=["state", "stream", "group", "cause"], name="streams_failed_state"),
            models.Index(fields=["stream", "group", "due_at", "id"], name="streams_failed_due"),
            models.Index(fields=["active_queue", "place", "id"], name="streams_stored_queue"),
            models.Index(fields=["parked_for", "id"], name="streams_stored_parked"),
            models.Index(fields=["claim_expires_at"], name="streams_stored_claim"),
            models.Index(fields=["stream", "group", "turn", "due_at"], name="streams_stored_turn"),
            models.Index(fields=["key_hash"], name="streams_failed_key"),
            models.Index(fields=["business_hash"], name="streams_failed_business"),
        )

    def __str__(self) -> str:
        return f"{self.type} {self.business_id}".strip() or self.entry_id

    @property
    def phase(self) -> Phase:
        if self.state != self.State.WAITING:
            return Phase(self.state)
        if self.claim_expires_at is not None:
            return Phase.CLAIMED
        if self.parked_for is not None:
            return Phase.PARKED
        return Phase.QUEUED if self.due_at is None else Phase.SCHEDULED

    @property
    def was_decided_on(self) -> bool:
        """By an operator, so that it is not simply deleted once it is applied."""
        return bool(self.first_dead_at or self.may_be_late or self.apply_anyway)

    @property
    def runs_alone(self) -> bool:
        """Whether a claimed row must stay out of batches."""
        special = self.apply_anyway or self.unless_overtaken or self.waits_for == self.Wait.PROBE
        return bool(special) or (self.attempts > 1 and not self.asked_to_retry)

    def original_entry(self) -> Entry:
        return Entry(self.partition, self.entry_id, load_fields(self.fields))

    def entry(self) -> Entry:
        return Entry(self.partition, self.entry_id, load_fields(self.edited_fields or self.fields))

    def secrets(self) -> Secrets:
        """An edit may have replaced a secret, and left a copy of it elsewhere."""
        stream = registry.options_of(self.stream)
        before = secrets_of(stream, self.original_entry()) if self.edited_fields else ()
        return secrets_of(stream, self.entry()).union(before)

    def attempt_history(self) -> list[dict[str, Any]]:
        return list(json.loads(self.history))


class FailedEvent(StoredEvent):
    """The admin's page of retrying events. Its permissions have this name."""

    class Meta:
        proxy = True
        verbose_name = _("retrying event")
        verbose_name_plural = _("retrying events")
        default_permissions = ("view",)
        permissions = (
            ("run_failedevent", "Can run a retrying event now"),
            ("cancel_failedevent", "Can cancel a retrying event"),
        )


class DeadLetterManager(models.Manager["DeadLetter"]):
    def get_queryset(self) -> "models.QuerySet[DeadLetter]":
        return super().get_queryset().filter(state=StoredEvent.State.DEAD)


class DeadLetter(StoredEvent):
    objects: ClassVar[DeadLetterManager] = DeadLetterManager()

    class Meta:
        proxy = True
        verbose_name = _("dead letter")
        verbose_name_plural = _("dead letters")
        default_permissions = ("view",)
        permissions = (
            ("replay_deadletter", "Can replay a dead letter"),
            ("discard_deadletter", "Can discard a dead letter"),
            ("edit_deadletter", "Can edit a dead letter's payload and replay it"),
        )
