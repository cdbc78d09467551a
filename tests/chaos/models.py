from django.db import models


class Account(models.Model):
    """Its row lock defines the order of one key's events."""

    last = models.IntegerField(default=0)


class Committed(models.Model):
    """Written in the same transaction as each event, by the producer's own code."""

    key = models.IntegerField()
    seq = models.IntegerField()
    token = models.CharField(max_length=32)
    poison = models.BooleanField()
    pays = models.BooleanField()


class Effect(models.Model):
    """No constraint here could hide a double."""

    group = models.CharField(max_length=10)
    key = models.IntegerField()
    seq = models.IntegerField()
    token = models.CharField(max_length=32)
