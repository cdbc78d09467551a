from django.db import models


class Fulfilment(models.Model):
    """What has arrived for one order so far."""

    order = models.CharField(max_length=32, unique=True)
    paid = models.BooleanField(default=False)
    reserved = models.BooleanField(default=False)
    state = models.CharField(max_length=9, default="waiting")
