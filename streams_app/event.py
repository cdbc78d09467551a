from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Event:
    """One fact, as `publish` returns it and a handler receives it."""

    id: str
    stream: str
    type: str
    key: str
    business_id: str
    time: datetime
    data: Any
    previous: dict[str, Any] | None = None
    attempt: int = 1
