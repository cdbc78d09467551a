"""Importing this makes a worker die in the middle of the flash sale's 50th order."""

import os
import signal

from django.db.models.signals import post_save
from django.dispatch import receiver

from example_project.flashsale.models import SaleOrder


@receiver(post_save, sender=SaleOrder)
def die_midway(**kwargs):
    if SaleOrder.objects.count() == 50:
        os.kill(os.getpid(), signal.SIGKILL)
