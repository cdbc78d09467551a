"""Events that are declared as classes, and their upgrades from earlier versions."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from streams_app.core.jsontext import encode_json
from streams_app.core.text import printable, shorten
from streams_app.errors import InvalidEvent

Selector = str | Callable[[Any], Any] | None
"""A field's name, or a function of the instance."""
_MOST_NAMED = 5


@dataclass(kw_only=True, eq=False)
class EventType:
    name: str
    cls: type
    version: int
    business_id: Selector
    key: Selector
    upgrades: dict[int, Callable[[Any], Any]] = field(default_factory=dict)
    """By the version that each starts from."""

    @cached_property
    def _adapter(self) -> Any:
        try:
            from pydantic import TypeAdapter
        except ImportError:
            raise ImproperlyConfigured(
                f"The typed event {self.name!r} needs Pydantic. "
                "Install the pydantic extra of django-streams-app."
            ) from None
        return TypeAdapter(self.cls)

    def schema(self, ref_template: str = "#/$defs/{model}") -> dict[str, Any]:
        return self._adapter.json_schema(ref_template=ref_template)

    def problem(self) -> str | None:
        """Why the class cannot be an event."""
        try:
            schema = self.schema()
        except Exception as error:
            return f"{self.cls.__qualname__} has no JSON form: {str(error).splitlines()[0]}"
        if '"writeOnly": true' in json.dumps(schema):
            return (
                f"{self.cls.__qualname__} has a secret field, which Pydantic would publish as "
                "asterisks. Make it a str, and add its name to STREAMS['MASK_FIELDS']."
            )
        return None

    def missing_upgrades(self) -> list[int]:
        return [version for version in range(1, self.version) if version not in self.upgrades]

    def load(self, data: Any) -> Any:
        """An instance, from JSON data of the current version."""
        try:
            return self._adapter.validate_json(encode_json(data))
        except (InvalidEvent, ImproperlyConfigured):
            raise
        except Exception as error:
            # Pydantic's own message would repeat the values, secrets among them.
            raise InvalidEvent(f"{self._subject} is not valid: {_describe(error)}.") from None

    def dump(self, instance: Any) -> Any:
        try:
            options = {"by_alias": True, "round_trip": True, "warnings": False}
            return self._adapter.dump_python(instance, mode="json", **options)
        except (TypeError, ValueError) as error:
            raise InvalidEvent(f"{self._subject} cannot be encoded: {error}.") from None

    def checked(self, data: Any) -> Any:
        """The instance that a consumer will get. A dataclass does not check its own fields."""
        return self.load(self.dump(data) if isinstance(data, self.cls) else data)

    def upgraded(self, data: Any, version: int) -> Any:
        for step in range(version, self.version):
            what = f"The upgrade of {self.name!r} from version {step}"
            if step not in self.upgrades:
                raise InvalidEvent(f"{what} is missing.")
            try:
                result = self.upgrades[step](data)
                data = json.loads(encode_json(result))
            except Exception as error:
                raise InvalidEvent(f"{what} raised {type(error).__name__}: {error}") from error
            if result is None:
                raise InvalidEvent(f"{what} returned None. It must return the new data.")
        return data

    def select(self, selector: Selector, instance: Any, what: str) -> Any:
        if selector is None:
            return None
        value = selector(instance) if callable(selector) else getattr(instance, selector)
        if value is None:  # A generated ID in its place would switch dedup or order off.
            raise InvalidEvent(f"{self._subject} has None for its {what}.")
        return value

    @property
    def _subject(self) -> str:
        return f"The data of {self.name!r} (version {self.version})"


def _describe(error: Any) -> str:
    if not hasattr(error, "errors"):  # From a validator or `__post_init__`.
        return f"{type(error).__name__}: {error}"
    problems = [
        f"{'.'.join(map(str, found['loc'])) or 'data'}: {found['msg']}"
        for found in error.errors(include_input=False)[:_MOST_NAMED]
    ]
    return printable(shorten("; ".join(problems), 1000))
