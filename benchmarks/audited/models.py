"""The tracked model's twins under the history packages."""

import pghistory
from simple_history.models import HistoricalRecords

from benchmarks.models import Account


class HistoryAccount(Account):
    history = HistoricalRecords()


@pghistory.track(pghistory.InsertEvent(), pghistory.UpdateEvent(), pghistory.DeleteEvent())
class TriggerAccount(Account):
    pass
