import time

from django.db import models


class Effect(models.Model):
    """The one ORM insert that every contender makes. Nothing here could hide a double."""

    n = models.IntegerField()
    key = models.IntegerField()
    at = models.FloatField(default=time.time)


class Seen(models.Model):
    """The dedup table of the bare loop and the peers."""

    business_id = models.CharField(max_length=64, primary_key=True)


class Called(models.Model):
    """The peers' dedup table for calls that write nothing else."""

    business_id = models.CharField(max_length=64, primary_key=True)
    at = models.FloatField()


class BareOutbox(models.Model):
    business_id = models.TextField()
    data = models.TextField()
    sent = models.BooleanField(default=False)

    class Meta:
        indexes = (models.Index(fields=["id"], condition=models.Q(sent=False), name="bare_unsent"),)


class Account(models.Model):
    balance = models.IntegerField(default=0)
    status = models.CharField(max_length=10, default="open")

    class Meta:
        abstract = True


class PlainAccount(Account):
    pass


class TrackedAccount(Account):
    pass
