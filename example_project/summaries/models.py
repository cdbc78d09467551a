from django.db import models


class Ticket(models.Model):
    """A customer's request for support."""

    text = models.TextField()
    summary = models.TextField(blank=True)
