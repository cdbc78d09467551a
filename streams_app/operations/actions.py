from collections.abc import Sequence

from streams_app.core import clock
from streams_app.core.text import printable, shorten
from streams_app.db.aliases import home_alias
from streams_app.models import OperatorAction

_NAMED_ROWS = 100


class Action:
    """The record of one operator action. It is written first, so an interrupted one shows too."""

    def __init__(self, actor: str, action: str, detail: str) -> None:
        self.actor = shorten(printable(actor), 255)
        self.count = 0
        self._detail = printable(detail)
        self._subjects: list[str] = []
        self._record = OperatorAction.objects.using(home_alias()).create(
            time=clock.now(), actor=self.actor, action=action, count=0, detail=self._detail
        )

    def done(self, count: int, subjects: Sequence[object] = ()) -> None:
        self.count += count
        self._subjects += map(str, subjects[: _NAMED_ROWS - len(self._subjects)])
        named = ", ".join(self._subjects) + (", …" if self.count > _NAMED_ROWS else "")
        self._record.count = self.count
        self._record.detail = (
            f"{self._detail}: {printable(named)}" if self._subjects else self._detail
        )
        self._record.save(update_fields=["count", "detail"])
