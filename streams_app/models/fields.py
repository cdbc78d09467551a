from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models.functions import Coalesce
from django.utils.translation import gettext_lazy as _

from streams_app.core import clock

if TYPE_CHECKING:
    Field = models.Field[Any, Any]
else:
    Field = models.Field


TENANT = Coalesce("tenant", models.Value(""))
"""A row's tenant, or "". It is NULL in the rows of release 0.1.0."""


def tenant_field() -> "models.CharField[Any, Any]":
    return models.CharField(_("tenant"), max_length=255, null=True)


class InstantField(Field):
    """An aware datetime, stored as microseconds since the epoch.

    With `USE_TZ = False` a `DateTimeField` holds local time, and leases and due times would
    jump by an hour twice a year.
    """

    empty_strings_allowed = False

    def get_internal_type(self) -> str:
        return "BigIntegerField"

    def from_db_value(self, value: int | None, expression: Any, connection: Any) -> Any:
        return self.to_python(value)

    def to_python(self, value: Any) -> datetime | None:
        if value is None or isinstance(value, datetime):
            return value
        return clock.to_datetime(int(value))

    def get_prep_value(self, value: Any) -> Any:
        return clock.to_instant(value) if isinstance(value, datetime) else value

    def value_to_string(self, obj: models.Model) -> str:
        return str(self.get_prep_value(getattr(obj, self.attname)))

    def value_from_object(self, obj: models.Model) -> Any:
        # Serializers would cut a datetime to milliseconds.
        return self.get_prep_value(getattr(obj, self.attname))
