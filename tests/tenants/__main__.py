"""A small django-tenants project. Django's groups stand in for a table that each tenant has."""

import json
import os

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction

given = json.loads(os.environ["TEST_TENANTS"])
SHARED = ["django_tenants", "django.contrib.contenttypes", "streams_app", "tests.tenants"]
settings.configure(
    DATABASES={"default": given["database"] | {"ENGINE": "django_tenants.postgresql_backend"}},
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
    DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
    SHARED_APPS=SHARED,
    TENANT_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
    INSTALLED_APPS=[*SHARED, "django.contrib.auth"],
    TENANT_MODEL="tenants.Customer",
    TENANT_DOMAIN_MODEL="tenants.Domain",
    STREAMS=given["streams"] | {"MIDDLEWARE": ["recipe.Tenants"]},
)
django.setup()


def main():
    from django.contrib.auth.models import Group, User
    from django_tenants.utils import schema_context

    from streams_app import Stream
    from streams_app.db.clock import DatabaseNow
    from tests.tenants.models import Customer

    stream, tenants = Stream("s", keys_per_tenant=True), ["acme", "zenith"]
    stream.track(User, fields=["username", "email"], key="username")
    stream.handler("reminder", group="g")(lambda event: Group.objects.create(name="reminder"))

    @stream.handler("user.created", group="g", once_per="username")
    def note(event):
        Group.objects.create(name=f"{event.key} of {event.data['email']}")
        transaction.on_commit(lambda: Group.objects.create(name="after the commit"))

    call_command("migrate_schemas", "--shared", "--run-syncdb", verbosity=0)
    for name in tenants:
        Customer(schema_name=name).save(verbosity=0)
        with schema_context(name):
            User.objects.create(username="invoice 1", email=name)
            stream.publish("reminder", {}, business_id=1, key="invoice 1", delay=3600)
    with schema_context("acme"):
        assert stream.cancel("reminder", 1)
    django.apps.apps.get_model("streams_app.ScheduledEvent").objects.update(position=DatabaseNow())
    call_command("stream_consume", "--burst")
    found = {}
    for name in tenants:
        with schema_context(name):
            found[name] = list(Group.objects.order_by("id").values_list("name", flat=True))
    print(json.dumps(found))


main()
