"""How far a group has come. These rows are on its database, and go back in time with it."""

from django.db import models

from streams_app.models.fields import InstantField


class Checkpoint(models.Model):
    """One group on one partition."""

    id = models.BigAutoField(primary_key=True)
    group_identity = models.BigIntegerField()
    partition = models.SmallIntegerField()
    # Raised before every XACK, and noted in Redis with it.
    number = models.BigIntegerField(default=0)
    # The number at which the present term began.
    term = models.BigIntegerField(default=0)
    # Every event up to this position has an outcome in this database.
    through = models.BigIntegerField()
    # What was sent up to this position had left Redis before the group began.
    began_after = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(
                fields=["group_identity", "partition"], name="streams_checkpoint_unique"
            ),
        )

    def __str__(self) -> str:
        return f"checkpoint {self.number}"


class SkipMark(models.Model):
    """How far a group has skipped, on one partition, the types that one release did not handle."""

    id = models.BigAutoField(primary_key=True)
    identity = models.BigIntegerField(unique=True)
    group_identity = models.BigIntegerField(db_index=True)
    partition = models.SmallIntegerField()
    # What that release did handle, as JSON.
    subscriptions = models.TextField()
    through = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"skipped through {self.through}"


class AuditRecord(models.Model):
    """What the audit has found for one group."""

    id = models.BigAutoField(primary_key=True)
    group_identity = models.BigIntegerField(unique=True)

    # The continuous audit. Its position in each outbox and partition is under "alias partition".
    positions = models.JSONField(default=dict)
    checked_at = InstantField(null=True)
    checked = models.BigIntegerField(default=0)
    repaired_at = InstantField(null=True)
    repaired = models.BigIntegerField(default=0)

    # The last `stream_audit`, and the holes that it left.
    full_at = InstantField(null=True)
    holes = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.checked} checked"
