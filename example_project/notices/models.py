from django.db import models


class PaymentNotice(models.Model):
    order_id = models.CharField(max_length=32)
    amount = models.DecimalField(max_digits=10, decimal_places=2)
