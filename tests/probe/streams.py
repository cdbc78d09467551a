import os

from django.conf import settings
from django.contrib.auth.models import Group

from streams_app import Stream
from tests.probe import models
from tests.probe.models import Item, Line, Page, Post, Record, Seat, Shop, TrackedTwin
from tests.probe.script import declare

tracked = Stream("tracked")
tracked.track(
    Item,
    fields=["code", "status", "price", "stock", "doubled", "owner"],
    key="code",
    transitions={"item.sold": {"status": "sold"}, "item.dear": lambda row: row["price"] > 100},
)
tracked.track(Record, fields=["id", "file", "document", "moment", "day", "span", "blob"])
tracked.track(Shop, fields=["name", "open"])
tracked.track(Post, fields=["title", "tags", "editors"])
tracked.track(Page, fields=["gone"])
tracked.track(Seat, fields=["taken"])
tracked.track(Group, fields=["name", "permissions"], bulk=False)
tracked.track(
    TrackedTwin,
    fields=["code", "n", "flag", "ratio", "document", "secret", "vector", "owner"],
    name="twin",
)
tracked.track(
    Line, fields=["id", "address", "quantity"], key="order__code", no_previous=["address"]
)
if hasattr(models, "Leaf"):
    tracked.track(models.Leaf, fields=["shade"])

for declaration in getattr(settings, "PROBE_DECLARATIONS", []):
    declare(**declaration)

if "TEST_IMPORT" in os.environ:
    __import__(os.environ["TEST_IMPORT"])
