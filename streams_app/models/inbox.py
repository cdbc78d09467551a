import json
from typing import Any, ClassVar

from django.db import models
from django.utils.translation import gettext_lazy as _

from streams_app.core.codec import load_fields, secrets_of
from streams_app.core.declarations import registry
from streams_app.core.entries import Entry
from streams_app.core.masking import Secrets
from streams_app.models.fields import InstantField, tenant_field


def retries_alone(failed_attempts: int, cause: str) -> bool:
    """Only events that were put off by `Retry` come back in batches."""
    return failed_attempts > 0 and cause.partition(" ")[0] != "Retry"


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
    # These two allow NULL so that adding them rewrites no table.
    tenant = tenant_field()
    # The version of the data behind `data_hash`.
    version = models.IntegerField(null=True)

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


class FailedEvent(models.Model):
    """An event that a group has taken out of Redis without applying it."""

    class State(models.TextChoices):
        WAITING = "waiting", _("waiting")
        DEAD = "dead", _("dead letter")
        RESOLVED = "resolved", _("replayed")
        DISCARDED = "discarded", _("discarded")

    class Run(models.TextChoices):
        NONE = ""
        SHARED = "shared"
        ALONE = "alone"
        BURYING = "burying"

    class Wait(models.TextChoices):
        SNOOZE = "snooze"
        DEBOUNCE = "debounce"
        RATE = "rate"
        BREAKER = "breaker"
        NEWER_WORKER = "newer"
        # Chosen to probe its breaker; or let through one that had opened for bad events only.
        PROBE = "probe"
        TRIAL = "trial"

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
    # Rows of one group and key form a key queue, and run in ID order. `home_line` names the queue.
    # `line` is the same while the row holds its place, and NULL once it has left.
    home_line = models.BigIntegerField()
    line = models.BigIntegerField(null=True)
    # NULL while behind another row. While claimed, this is when the claim expires.
    due_at = InstantField(_("next attempt"), null=True)
    # The consumer that has claimed the row or, with no `run`, that holds the entry it copies.
    owner = models.CharField(max_length=120, blank=True)
    run = models.CharField(max_length=7, choices=Run, blank=True)
    # Raised by every claim and decision, so that a stale worker's writes match nothing.
    version = models.IntegerField(default=0)
    attempts = models.IntegerField(_("attempts"), default=0)
    # Above 0, the event is a suspect and runs in a process of its own.
    crashes = models.IntegerField(default=0)
    apply_anyway = models.BooleanField(default=False)
    first_dead_at = InstantField(null=True)
    # These five allow NULL so that adding them rewrites no table.
    tenant = tenant_field()
    snoozes = models.IntegerField(_("snoozes"), null=True)
    waits_for = models.CharField(max_length=8, choices=Wait, null=True)  # noqa: DJ001
    # It had to wait as part of a split batch of this size, and must not join a larger one.
    batch_limit = models.IntegerField(null=True)
    # Replayed after it had let go of its key, and only if nothing has overtaken it.
    unless_overtaken = models.BooleanField(null=True)
    decided_by = models.CharField(max_length=255, blank=True)

    cause = models.CharField(_("cause"), max_length=255, blank=True)
    error = models.TextField(_("error"), blank=True)
    traceback = models.TextField(_("traceback"), blank=True)
    history = models.TextField(default="[]")

    class Meta:
        verbose_name = _("retrying event")
        verbose_name_plural = _("retrying events")
        default_permissions = ("view",)
        permissions = (
            ("run_failedevent", "Can run a retrying event now"),
            ("cancel_failedevent", "Can cancel a retrying event"),
        )
        constraints = (models.UniqueConstraint(fields=["identity"], name="streams_failed_once"),)
        indexes = (
            models.Index(fields=["state", "stream", "group", "cause"], name="streams_failed_state"),
            models.Index(fields=["stream", "group", "due_at", "id"], name="streams_failed_due"),
            models.Index(fields=["line", "id"], name="streams_failed_line"),
            models.Index(fields=["key_hash"], name="streams_failed_key"),
            models.Index(fields=["business_hash"], name="streams_failed_business"),
        )

    def __str__(self) -> str:
        return f"{self.type} {self.business_id}".strip() or self.entry_id

    @property
    def runs_alone(self) -> bool:
        """Whether a claimed row must stay out of batches."""
        special = self.apply_anyway or self.unless_overtaken or self.waits_for == self.Wait.PROBE
        return bool(special) or retries_alone(self.attempts - 1, self.cause)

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


class DeadLetterManager(models.Manager["DeadLetter"]):
    def get_queryset(self) -> "models.QuerySet[DeadLetter]":
        return super().get_queryset().filter(state=FailedEvent.State.DEAD)


class DeadLetter(FailedEvent):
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
