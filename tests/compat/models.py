from django.contrib.postgres.fields import ArrayField, IntegerRangeField
from django.db import models
from djmoney.models.fields import MoneyField
from encrypted_fields.fields import EncryptedCharField, EncryptedIntegerField, EncryptedJSONField
from mptt.models import MPTTModel, TreeForeignKey
from polymorphic.models import PolymorphicModel
from simple_history.models import HistoricalRecords


class Invoice(models.Model):
    price = MoneyField(max_digits=8, decimal_places=2, default_currency="EUR")


class Patient(models.Model):
    name = EncryptedCharField(max_length=50)
    age = EncryptedIntegerField(null=True)
    notes = EncryptedJSONField(null=True)


class Ticket(models.Model):
    status = models.CharField(max_length=10)
    history = HistoricalRecords(history_user_id_field=models.IntegerField(null=True))


class Payment(PolymorphicModel):
    amount = models.IntegerField()


class CardPayment(Payment):
    last_digits = models.CharField(max_length=4)


class Folder(MPTTModel):
    name = models.CharField(max_length=20)
    parent = TreeForeignKey("self", null=True, on_delete=models.CASCADE)


class Sample(models.Model):
    spans = ArrayField(IntegerRangeField(), default=list)
    blobs = ArrayField(models.BinaryField(), default=list)
    amount = models.DecimalField(max_digits=5, decimal_places=2, default=0)
