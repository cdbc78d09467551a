import secrets

from django.db import models


def new_secret() -> str:
    return secrets.token_hex(32)


class Endpoint(models.Model):
    customer = models.CharField(max_length=100)
    url = models.URLField()
    secret = models.CharField(max_length=64, default=new_secret)
