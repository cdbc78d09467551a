from django.db import models


class SaleOrder(models.Model):
    item = models.CharField(max_length=50)
    buyer = models.CharField(max_length=50)
