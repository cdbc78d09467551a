"""One round of a consumer. Workers and `testing.drain` both run events through here."""

from collections import deque
from collections.abc import Sequence

from streams_app.consumer import report
from streams_app.consumer.completer import Completer
from streams_app.consumer.delivery import Delivery, Run
from streams_app.consumer.executor import Executor, Split
from streams_app.consumer.gate import Gate
from streams_app.consumer.outboxes import Outboxes
from streams_app.consumer.outcome import Kind
from streams_app.consumer.plan import Plan, defer_behind
from streams_app.consumer.planner import Planner
from streams_app.consumer.source import Source
from streams_app.consumer.user_code import Caller
from streams_app.core.declarations import Group


class Loop:
    def __init__(
        self, group: Group, worker: str, gate: Gate, caller: Caller, outboxes: Outboxes
    ) -> None:
        self.planner = Planner(group, outboxes)
        self.gate = gate
        self.executor = Executor(caller, gate.stopping)
        self.completer = Completer(caller, worker)

    def run_round(self, source: Source) -> bool:
        """Read, order, plan, execute, complete. Return whether any event was ready."""
        with self.executor.caller.noticing_altered_session():
            self.executor.server.note()
            source.read()
            ready = source.in_order()
            runs = self._follow(self.planner.plan(ready, source.busy_keys), source)
            try:
                while runs and not self.gate.is_shut() and self._start(runs[0], source):
                    runs = self._run_first(runs, source)
            finally:
                self.executor.commits.roll_back()
            source.end_round()
        return bool(ready)

    def _start(self, run: Run, source: Source) -> bool:
        if source.checkpoint_is_due() and not self.executor.commits.has_begun(run):
            source.checkpoint()
        return source.start(run)

    def _run_first(self, runs: deque[Run], source: Source) -> deque[Run]:
        """Return those that are left."""
        self.executor.server.require()
        if instead := self.gate.admit(runs):
            return self._follow(instead, source)
        run = runs.popleft()
        result = self.executor.execute(run, self._following(run, runs, source))
        if isinstance(result, Split):
            runs.extendleft(map(_keep_apart, reversed(result)))
            return runs
        self.executor.server.require()
        outcome = self.completer.complete(self.gate.review(result), source)
        if outcome.holds_key:
            return self._follow(defer_behind(outcome.deliveries, runs), source)
        return runs

    def _following(self, run: Run, rest: deque[Run], source: Source) -> Run | None:
        """The next run, if nothing will need the database between the two."""
        if not rest or run[0].row or source.checkpoint_is_due() or report.runs_user_code():
            return None
        return rest[0] if self.gate.is_idle_for(run) and self.gate.is_idle_for(rest[0]) else None

    def _follow(self, plan: Plan, source: Source) -> deque[Run]:
        """Complete what the plan has settled, and return what it leaves to run."""
        for outcome in plan.outcomes:
            self.executor.server.require()
            self.completer.complete(outcome, source)
        return deque(plan.runs)

    def store(self, deliveries: Sequence[Delivery], source: Source) -> int:
        """Put events in their key queues instead of running them. Return how many were new."""
        plan = self.planner.plan(deliveries, defer_all=True)
        self._follow(plan, source)
        return sum(len(o.deliveries) for o in plan.outcomes if o.kind is Kind.DEFERRED)


def _keep_apart(part: Run) -> Run:
    """Parts that wait at the gate would otherwise come back as the same batch, for ever."""
    for delivery in part:
        delivery.batch_limit = len(part)
    return part
