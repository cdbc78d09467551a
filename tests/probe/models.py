import uuid

from django.db import models
from django.db.models import F

from streams_app import TrackedQuerySet


class Effect(models.Model):
    """What a handler did. It has no constraint that could hide a double."""

    group = models.CharField(max_length=100)
    type = models.CharField(max_length=255)
    key = models.CharField(max_length=255)
    n = models.IntegerField(null=True)
    attempt = models.IntegerField(default=1)
    pid = models.IntegerField(default=0)


class Owner(models.Model):
    name = models.CharField(max_length=20, unique=True)


class Tag(models.Model):
    pass


class Note(models.Model):
    owner = models.ForeignKey(Owner, on_delete=models.CASCADE)


class CheapQuerySet(models.QuerySet):
    def cheap(self):
        return self.filter(price__lt=10)


class ItemQuerySet(CheapQuerySet, TrackedQuerySet):
    pass


class Item(models.Model):
    code = models.CharField(max_length=20, unique=True, null=True)  # noqa: DJ001
    status = models.CharField(max_length=10, db_default="new")
    price = models.DecimalField(max_digits=8, decimal_places=2, default=1)
    stock = models.IntegerField(default=0)
    doubled = models.GeneratedField(
        expression=F("stock") * 2, output_field=models.IntegerField(), db_persist=True
    )
    untracked = models.CharField(max_length=20, blank=True)
    owner = models.ForeignKey(Owner, null=True, on_delete=models.SET_NULL, related_name="items")
    maker = models.ForeignKey(Owner, null=True, on_delete=models.CASCADE, related_name="made")

    objects = ItemQuerySet.as_manager()


class ItemProxy(Item):
    class Meta:
        proxy = True


class SpecialItem(Item):
    extra = models.IntegerField(default=0)


class Record(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    file = models.FileField(blank=True)
    document = models.JSONField(null=True)
    moment = models.DateTimeField(null=True)
    day = models.DateField(null=True)
    span = models.DurationField(null=True)
    blob = models.BinaryField(null=True)

    objects = TrackedQuerySet.as_manager()


class Place(models.Model):
    name = models.CharField(max_length=20)

    objects = TrackedQuerySet.as_manager()


class Shop(Place):
    """Tracked, while its parent is not."""

    open = models.BooleanField(default=True)


class Post(models.Model):
    title = models.CharField(max_length=20, blank=True)
    tags = models.ManyToManyField(Tag, related_name="posts")
    editors = models.ManyToManyField(Owner, through="Editorship", related_name="edits")

    objects = TrackedQuerySet.as_manager()


class Editorship(models.Model):
    post = models.ForeignKey(Post, on_delete=models.CASCADE)
    owner = models.ForeignKey(Owner, on_delete=models.CASCADE)

    objects = TrackedQuerySet.as_manager()


class VisibleManager(models.Manager.from_queryset(TrackedQuerySet)):
    def get_queryset(self):
        return super().get_queryset().filter(gone=False).distinct()


class Page(models.Model):
    gone = models.BooleanField(default=False)

    objects = VisibleManager()
    everything = TrackedQuerySet.as_manager()

    class Meta:
        base_manager_name = "objects"


class Seat(models.Model):
    pk = models.CompositePrimaryKey("line", "number")
    line = models.IntegerField()
    number = models.IntegerField()
    taken = models.BooleanField(default=False)

    objects = TrackedQuerySet.as_manager()
