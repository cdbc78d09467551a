"""One backend's streams. A queue is a group, on a stream of its own for each band of priorities."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from streams_app.conf import DAY
from streams_app.core.arguments import require
from streams_app.core.declarations import registry
from streams_app.core.text import suggest
from streams_app.db.aliases import home_alias
from streams_app.stream import Stream
from streams_app.tasks import payloads
from streams_app.tasks.apis import TASK_OPTIONS
from streams_app.tasks.declared import Recurring
from streams_app.tasks.running import Runner

DEFAULT = "default"
_BANDS = {1: ":high", 0: "", -1: ":low"}
_AS_OTHERS_EXPECT = {"max_attempts": 1, "atomic": False, "timeout": DAY}
_OPTIONS = (*TASK_OPTIONS, "concurrency", "stream")


class Queues:
    def __init__(self, backend: str, params: Mapping[str, Any]) -> None:
        self.backend = backend
        self.problems: list[str] = []
        self.names: dict[str, None] = {}
        """Of the tasks that have handlers."""
        self.streams: dict[tuple[str, int], Stream] = {}
        self._runners: dict[tuple[str, int], Runner] = {}
        with self._noting_problems(f"TASKS[{backend!r}]"):
            self._declare(params.get("QUEUES", [DEFAULT]), params.get("OPTIONS", {}))

    @contextmanager
    def _noting_problems(self, subject: str) -> Iterator[None]:
        try:
            yield
        except ImproperlyConfigured as error:
            self.problems.append(f"{subject}: {error}")

    def _declare(self, listed: Any, options: Any) -> None:
        require(isinstance(options, Mapping), "OPTIONS must be a dict.")
        require(isinstance(listed, list | tuple | set), "QUEUES must be a list of names.")
        for name in options.keys() - _OPTIONS:
            hint = suggest(str(name).lower(), _OPTIONS)
            raise ImproperlyConfigured(f"OPTIONS has no {name!r}.{hint}")
        concurrency = options.get("concurrency")
        by_queue = concurrency if isinstance(concurrency, Mapping) else {}
        for name in by_queue.keys() - listed if listed else ():
            hint = suggest(str(name), listed)
            raise ImproperlyConfigured(f"concurrency names {name!r}, which is not in QUEUES.{hint}")
        self.defaults = _AS_OTHERS_EXPECT | {n: options[n] for n in TASK_OPTIONS if n in options}
        prefix = options.get(
            "stream", "tasks" if self.backend == DEFAULT else f"{self.backend}-tasks"
        )
        for queue in listed or {DEFAULT: None, **by_queue}:
            own = by_queue.get(queue) if isinstance(concurrency, Mapping) else concurrency
            for band, suffix in _BANDS.items():
                self.streams[queue, band] = stream = Stream(f"{prefix}.{queue}{suffix}")
                # A breaker would run a task again that has raised.
                stream.group(queue, strict=True, using=home_alias(), breaker=False, concurrency=own)
                self._runners[queue, band] = Runner(self, stream, queue)
                self._runners[queue, band].handle_the_rest(self.defaults)

    def options_of(self, task: Any) -> dict[str, Any]:
        own = ((name, getattr(task, name, None)) for name in TASK_OPTIONS)
        return self.defaults | {name: value for name, value in own if value is not None}

    def add(self, task: Any) -> None:
        """In every group, since `using` can send it to any."""
        if task.module_path not in self.names and self._runners:
            with self._noting_problems(task.module_path):
                for runner in self._runners.values():
                    runner.handle(task, self.options_of(task))
                self.names[task.module_path] = None

    def stream_for(self, task: Any) -> Stream:
        """With `QUEUES` empty any name is allowed, and those without a group share the default."""
        if task.module_path not in self.names:
            raise ImproperlyConfigured(" ".join(self.problems))
        band = (task.priority > 0) - (task.priority < 0)
        return self.streams.get((task.queue_name, band)) or self.streams[DEFAULT, band]

    def schedule(self, recurring: Recurring) -> None:
        task, args, kwargs, when = recurring
        if task.module_path in self.names:
            data = payloads.data_of(task, args, kwargs)
            self.stream_for(task).schedule(task.module_path, data, **when)

    def forget(self) -> None:
        for stream in self.streams.values():
            registry.forget(stream.name)
