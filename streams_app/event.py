from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:  # Python 3.11's has no default, and a bare `Event` must mean `Event[Any]`.
    import typing_extensions

    Data = typing_extensions.TypeVar("Data", default=Any, covariant=True)
else:
    Data = TypeVar("Data", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Event(Generic[Data]):
    """One fact, as `publish` returns it and a handler receives it."""

    id: str
    stream: str
    type: str
    key: str
    business_id: str
    time: datetime
    data: Data
    previous: dict[str, Any] | None = None
    attempt: int = 1
    source: str = ""
    version: int = 1
    headers: dict[str, str] = field(default_factory=dict)
    correlation_id: str = ""
    causation_id: str | None = None
