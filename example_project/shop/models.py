from django.db import models


class Order(models.Model):
    class Status(models.TextChoices):
        NEW = "new"
        PAID = "paid"
        CANCELLED = "cancelled"

    number = models.CharField(max_length=32, unique=True)
    customer = models.CharField(max_length=100)
    address = models.CharField(max_length=200, blank=True)
    total = models.DecimalField(max_digits=10, decimal_places=2)
    status = models.CharField(max_length=9, choices=Status, default=Status.NEW)

    def __str__(self) -> str:
        return self.number


# No unique constraint below: the app alone keeps these from being written twice.


class Payment(models.Model):
    order_number = models.CharField(max_length=32)
    amount = models.DecimalField(max_digits=10, decimal_places=2)


class Shipment(models.Model):
    order_number = models.CharField(max_length=32)
    address = models.CharField(max_length=200)


class LoyaltyPoints(models.Model):
    customer = models.CharField(max_length=100)
    points = models.IntegerField()

    class Meta:
        verbose_name_plural = "loyalty points"


class Report(models.Model):
    day = models.DateField()
    takings = models.DecimalField("takings so far", max_digits=12, decimal_places=2)
