from django.db import models


class Account(models.Model):
    """Its row lock defines the order of one key's events."""

    last = models.IntegerField(default=0)


class Committed(models.Model):
    """Written in the same transaction as each event, by the producer's own code."""

    key = models.IntegerField()
    seq = models.IntegerField()
    token = models.CharField(max_length=36)
    type = models.CharField(max_length=20, default="posted")
    poison = models.BooleanField(default=False)
    pays = models.BooleanField(default=False)
    cancelled = models.BooleanField(default=False)
    erased = models.BooleanField(default=False)


class Balance(models.Model):
    """A tracked row, whose number only rises."""

    last = models.IntegerField(default=0)


class Effect(models.Model):
    """No constraint here could hide a double."""

    group = models.CharField(max_length=20)
    key = models.IntegerField()
    seq = models.IntegerField()
    token = models.CharField(max_length=36)
