import uuid

from django.db import models
from django.db.models import F

from streams_app import TrackedQuerySet
from tests.probe.fields import Sealed, VectorField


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


class Place(models.Model):
    name = models.CharField(max_length=20)


class Shop(Place):
    """Tracked, while its parent is not."""

    open = models.BooleanField(default=True)


class Post(models.Model):
    title = models.CharField(max_length=20, blank=True)
    tags = models.ManyToManyField(Tag, related_name="posts")
    editors = models.ManyToManyField(Owner, through="Editorship", related_name="edits")


class Editorship(models.Model):
    post = models.ForeignKey(Post, on_delete=models.CASCADE)
    owner = models.ForeignKey(Owner, on_delete=models.CASCADE)


class VisibleManager(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(gone=False).distinct()


class Page(models.Model):
    gone = models.BooleanField(default=False)

    objects = VisibleManager()
    everything = models.Manager()  # noqa: DJ012

    class Meta:
        base_manager_name = "objects"


class Seat(models.Model):
    pk = models.CompositePrimaryKey("line", "number")
    line = models.IntegerField()
    number = models.IntegerField()
    taken = models.BooleanField(default=False)


class Twin(models.Model):
    """Tests write to a tracked and an untracked model of this shape, and compare."""

    id = models.IntegerField(primary_key=True)
    code = models.CharField(max_length=8, unique=True, null=True)  # noqa: DJ001
    n = models.IntegerField(default=0)
    flag = models.BooleanField(default=False)
    ratio = models.FloatField(null=True)
    document = models.JSONField(null=True)
    secret = Sealed(null=True)
    vector = VectorField(null=True)
    owner = models.ForeignKey(Owner, null=True, on_delete=models.SET_NULL, related_name="+")

    class Meta:
        abstract = True
        constraints = (models.CheckConstraint(condition=models.Q(n__lt=90), name="%(class)s_n"),)


class TrackedTwin(Twin):
    pass


class PlainTwin(Twin):
    pass


class Line(models.Model):
    order = models.ForeignKey(Item, null=True, on_delete=models.CASCADE)
    address = models.CharField(max_length=50)
    quantity = models.IntegerField(default=1)


if hasattr(models, "DB_CASCADE"):

    class Trunk(models.Model):
        pass

    class Branch(models.Model):
        trunk = models.ForeignKey(Trunk, on_delete=models.DB_CASCADE)

    class Leaf(models.Model):
        branch = models.ForeignKey(Branch, on_delete=models.DB_CASCADE)
        shade = models.ForeignKey(Trunk, null=True, on_delete=models.DB_SET_NULL)
