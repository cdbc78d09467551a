"""Django's task API on streams."""

import datetime as dt
import importlib
import json
import logging
import os
import pickle
import signal
import sys
from decimal import Decimal

import django
import django_tasks
import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import transaction
from django.utils import timezone
from django_tasks.exceptions import InvalidTaskError, TaskResultDoesNotExist, TaskResultMismatch

from streams_app import InvalidEvent, Stream, context, testing
from streams_app.core.declarations import registry
from streams_app.db import registration
from streams_app.models import DeadLetter, OutboxEvent, StoredEvent, TaskRecord
from streams_app.tasks import declared, schedule
from tests.probe import tasks
from tests.probe.models import Effect
from tests.world import in_thread, several_writers
from tools.processes import wait_for

BACKEND = "streams_app.tasks.StreamBackend"
APIS = ["django_tasks", *["django.tasks"] * (django.VERSION >= (6, 0))]


@pytest.fixture(autouse=True)
def configure(world, settings, monkeypatch):
    def configure(queues=("default", "other"), **options):
        settings.TASKS = {"default": {"BACKEND": BACKEND, "QUEUES": queues, "OPTIONS": options}}

    monkeypatch.setattr(declared, "_tasks", type(declared._tasks)(dict))
    monkeypatch.setattr(declared, "_schedules", type(declared._schedules)(list))
    for task in vars(tasks).values():
        if isinstance(task, django_tasks.base.Task):
            declared.add("default", task)
    configure()
    return configure


@pytest.fixture
def module(world, monkeypatch):
    """Write and import a module that no app's `tasks.py` knows of."""

    def write(code, api="django_tasks"):
        (world.folder / "elsewhere.py").write_text(f"from {api} import task\n{code}")
        sys.modules.pop("elsewhere", None)
        importlib.invalidate_caches()
        return importlib.import_module("elsewhere")

    monkeypatch.syspath_prepend(world.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("elsewhere", None)


def start_worker(world, *arguments):
    only_tasks = {"TASKS": world.settings.TASKS, "PROBE_DECLARATIONS": [{"group": None}]}
    return world.worker(*arguments, environment={"PYTHONPATH": str(world.folder)}, **only_tasks)


def status_of(result):
    result.refresh()
    return result.status


def wait_until(result, status):
    wait_for(lambda: status_of(result) == status, lambda: f"{status}, and not {result}")


# The API


@pytest.mark.parametrize("api", APIS)
def test_a_result_has_every_field_and_each_signal_comes_once(world, module, api, caplog):
    code = "@task(takes_context=True)\ndef greet(context, name, *, end):\n"
    greet = module(
        code + "    return [name + end, context.attempt, context.task_result.status]", api
    ).greet
    package, heard = importlib.import_module(api), []

    def hear(signal, sender, task_result, **kwargs):
        heard.append((task_result.status, type(task_result)))

    for name in ("task_enqueued", "task_started", "task_finished"):
        getattr(package.signals, name).connect(hear)
    result = greet.using(queue_name="other", priority=7).enqueue("Zoë\0", end="!")
    assert (status_of(result), result.attempts, result.started_at) == ("READY", 0, None)
    world.burst()
    read = package.default_task_backend.get_result(result.id)
    assert read.return_value == ["Zoë\0!", 1, "RUNNING"]
    assert (read.args, read.kwargs, read.backend, read.errors) == (
        ["Zoë\0"],
        {"end": "!"},
        "default",
        [],
    )
    assert (read.task, read.attempts, read.is_finished) == (result.task, 1, True)
    assert read.enqueued_at <= read.started_at == read.last_attempted_at <= read.finished_at
    assert heard == [(s, package.TaskResult) for s in ("READY", "RUNNING", "SUCCESSFUL")]
    with pytest.raises(package.exceptions.TaskResultDoesNotExist):
        package.default_task_backend.get_result("none")
    if hasattr(greet, "_reconstruct"):
        assert pickle.loads(pickle.dumps(greet.using(key="k"))) == greet.using(key="k")


def test_async_tasks_and_the_async_calls(world):
    result = async_to_sync(tasks.add.aenqueue)(1, 2)
    world.burst()
    async_to_sync(result.arefresh)()
    assert result.return_value == async_to_sync(tasks.add.aget_result)(result.id).return_value == 3
    with pytest.raises(TaskResultMismatch):
        tasks.echo.get_result(result.id)


def test_a_task_belongs_to_its_callers_transaction_and_runs_outside_any(world):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        lost = tasks.echo.enqueue()
        1 / 0  # noqa: B018
    with transaction.atomic(using="other"):
        kept = tasks.echo.enqueue(1)
    assert status_of(kept) == "READY"
    world.burst()
    kept.refresh()
    assert kept.return_value == {"args": [1], "kwargs": {}, "in_transaction": False}
    with pytest.raises(TaskResultDoesNotExist):
        lost.refresh()


def test_a_task_that_raises_runs_once_and_can_be_replayed(world, caplog):
    results = [tasks.plain.enqueue(n=n, fails=1) for n in range(12)]
    world.burst()
    assert [status_of(result) for result in results] == ["FAILED"] * 12
    (error,) = results[0].errors
    assert (error.exception_class, "failure 1" in error.traceback) == (ValueError, True)
    logged = [r for r in caplog.records if r.name == "django_tasks" and r.levelno == logging.ERROR]
    assert [record.exc_info[0] for record in logged] == [ValueError] * 12
    world.command("stream_dlq", "replay", "--all")
    assert (status_of(results[0]), results[0].finished_at) == ("READY", None)
    world.burst()
    assert (status_of(results[0]), results[0].attempts, len(results[0].errors)) == (
        "SUCCESSFUL",
        2,
        1,
    )


@pytest.mark.parametrize("api", APIS)
def test_djangos_own_log_of_a_failure_hides_secrets(world, module, api, caplog):
    code = "@task\ndef pay(token):\n    raise ValueError(f'bad {token}')"
    module(code, api).pay.enqueue("hunter2-hunter2")
    world.burst()
    (record,) = [r for r in caplog.records if r.name == api and r.levelno == logging.ERROR]
    assert logging.Formatter().format(record).endswith("ValueError: bad ********")


def test_an_atomic_task_retries_and_commits_once(world):
    result, hopeless = tasks.exactly_once.enqueue(n=0, fails=2), tasks.exactly_once.enqueue(fails=9)
    world.burst()
    assert (status_of(result), result.attempts, len(result.errors)) == ("SUCCESSFUL", 3, 2)
    assert (status_of(hopeless), len(hopeless.errors), world.effects()) == ("FAILED", 3, [0])


def test_run_after_schedules_and_drain(world):
    later = tasks.plain.using(run_after=timezone.now() + dt.timedelta(hours=2)).enqueue(n=1)
    schedule(tasks.plain, cron="0 3 * * *", kwargs={"n": 2})
    testing.drain()
    assert (status_of(later), tasks.plain.get_result(later.id).task) == ("READY", later.task)
    testing.drain(skip=dt.timedelta(days=1))
    assert sorted(world.effects()) == [1, 2]
    assert set(TaskRecord.objects.values_list("status", flat=True)) == {"SUCCESSFUL"}


def test_a_failed_task_holds_its_key_and_a_key_has_no_priority(world):
    for n in range(3):
        tasks.plain.using(key="k").enqueue(n=n, fails=int(n == 1))
    world.burst()
    assert world.effects() == [0, 1]
    world.command("stream_dlq", "replay", "--all")
    world.burst()
    assert world.effects() == [0, 1, 1, 2]
    with pytest.raises(InvalidTaskError, match="cannot have a priority"):
        tasks.plain.using(key="k", priority=1)


def test_a_repeated_business_id_gives_the_first_result(world):
    once = tasks.plain.using(business_id=7)
    first = once.enqueue(n=0, returns="first")
    world.burst()
    with transaction.atomic():
        repeat = once.using(priority=5, queue_name="other").enqueue(n=1)
        with context(tenant="acme"):
            assert once.enqueue(n=2).id != first.id
    world.burst()
    assert (repeat.id, repeat.return_value, world.effects()) == (first.id, "first", [0, 2])


@several_writers
def test_two_who_race_on_a_business_id_get_one_result(world):
    once, ids = tasks.plain.using(business_id="x"), []
    with transaction.atomic():
        ids.append(once.enqueue(n=0).id)
        rival = in_thread(lambda: ids.append(once.enqueue(n=1).id))
    rival.join()
    assert (len(ids), len(set(ids)), OutboxEvent.objects.count()) == (2, 1, 1)


@several_writers
def test_no_band_waits_behind_a_lower_one_and_concurrency_is_by_queue(world, configure):
    configure(concurrency={"other": 3})
    latch = world.latch()
    held = [tasks.plain.using(priority=-1).enqueue(**latch.data) for _ in range(3)]
    held += [tasks.exactly_once.using(queue_name="other").enqueue(**latch.data) for _ in range(4)]
    quick = [tasks.echo.using(priority=priority).enqueue() for priority in (0, 1)]
    world.background()
    for result in quick:
        wait_until(result, "SUCCESSFUL")
    latch.entered(4)
    assert [status_of(result) for result in held].count("RUNNING") == 4


def test_any_queue_is_allowed_if_none_is_listed(world, configure):
    configure(queues=[])
    result = tasks.echo.using(queue_name="any name at all").enqueue()
    testing.drain()
    assert (status_of(result), tasks.echo.get_result(result.id).task) == ("SUCCESSFUL", result.task)


# Bad input


@pytest.mark.parametrize(
    "value", [dt.date.min, Decimal(1), float("nan"), "x" * 2**20, b"\xff"], ids=type
)
def test_bad_arguments_raise_and_write_nothing(world, value):
    with transaction.atomic():
        for task in (tasks.echo, tasks.echo.using(business_id=1)):
            with pytest.raises((TypeError, ValueError)):
                task.enqueue(value)
        assert (TaskRecord.objects.count(), OutboxEvent.objects.count()) == (0, 0)


@pytest.mark.parametrize(
    ("kind", "error"), [("set", TypeError), ("huge", ValueError), ("nan", InvalidEvent)]
)
def test_a_result_that_cannot_be_stored_fails_its_task_once(world, kind, error):
    result = tasks.return_something_odd.enqueue(kind)
    testing.drain()
    assert (status_of(result), result.attempts, result.errors[0].exception_class) == (
        "FAILED",
        1,
        error,
    )
    assert "return value cannot be stored" in result.errors[0].traceback


@pytest.mark.parametrize(
    "result_id", ["", " ", "a\0", "\ud800", "x" * 10**5, None, 5, 1.5, b"a"], ids=type
)
def test_an_unknown_or_malformed_id_does_not_exist(world, result_id):
    with pytest.raises(TaskResultDoesNotExist):
        tasks.echo.get_result(result_id)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"max_atempts": 2}, "Did you mean 'max_attempts'"),
        ({"concurrency": {"defualt": 2}}, "Did you mean 'default'"),
        ({"concurrency": 0}, "concurrency of group"),
        ({"rate": "fast"}, "rate must be"),
    ],
)
def test_check_names_a_bad_option_and_enqueue_refuses(world, configure, options, text):
    configure(**options)
    with pytest.raises(CommandError, match=text):
        world.command("check")
    with pytest.raises(ImproperlyConfigured, match=text):
        tasks.echo.enqueue()


def test_another_producer_can_run_only_a_declared_task(world, module):
    (world.folder / "dangerous.py").write_text("raise SystemExit('It was imported.')")
    names = ["tests.probe.tasks.no_task", "os.abort", "dangerous.f", "*", "tests.probe.tasks.echo"]
    for name in names:
        entry = {"specversion": "1.0", "id": name, "type": name, "source": "x", "data": "{}"}
        testing.deliver_entry("tasks.default", entry)
    world.command("stream_dlq", "replay", "--all")
    testing.drain()
    errors = DeadLetter.objects.order_by("id").values_list("error", flat=True)
    assert list(errors) == [f"Reject: The code has no task {name}." for name in names[:-1]]
    statuses = [django_tasks.default_task_backend.get_result(name).status for name in names]
    assert statuses == ["FAILED"] * 4 + ["SUCCESSFUL"]


# Deploys, crashes and losses


def forget_task(configure, name):
    del declared._tasks["default"][name]
    sys.modules.pop("elsewhere")
    configure()


@pytest.mark.parametrize("options", ["", "max_attempts=2, backoff=[0], rate='100/s'"])
def test_a_task_outside_tasks_py_is_imported_and_keeps_its_options(
    world, configure, module, options
):
    result = module(f"@task({options})\ndef fail():\n    1 / 0").fail.enqueue()
    forget_task(configure, "elsewhere.fail")
    world.background()
    wait_for(DeadLetter.objects.exists)
    assert (status_of(result), result.attempts) == ("FAILED", 1 + bool(options))


def test_a_task_that_has_left_the_code_is_a_dead_letter_unless_a_release_has_it(
    world, configure, module
):
    result = module("@task()\ndef new():\n    pass").new.enqueue()
    registration.record_declarations(registry.groups(), deploying=True)
    (world.folder / "elsewhere.py").unlink()
    forget_task(configure, "elsewhere.new")
    testing.drain()
    assert (status_of(result), StoredEvent.objects.get().state) == ("READY", "waiting")
    registration.record_declarations(registry.groups(), deploying=True)
    testing.drain(skip=10)
    assert (status_of(result), DeadLetter.objects.count()) == ("FAILED", 1)
    assert "has no task elsewhere.new" in result.errors[0].traceback


@several_writers
@pytest.mark.parametrize("task", ["plain", pytest.param("exactly_once", marks=pytest.mark.slow)])
def test_a_task_whose_worker_died_runs_again(world, task):
    latch = world.latch()
    result = getattr(tasks, task).enqueue(returns=5, **latch.data)
    start_worker(world)
    latch.entered()
    assert status_of(result) == "RUNNING"
    os.kill(int(result.worker_ids[0].rpartition("-")[2]), signal.SIGKILL)
    latch.open()
    wait_until(result, "SUCCESSFUL")
    assert (result.return_value, len(set(result.worker_ids))) == (5, 2)
    assert Effect.objects.count() == (2 if task == "plain" else 1)


@several_writers
@pytest.mark.slow
def test_a_task_that_hangs_fails_with_that_reason(world):
    result = tasks.brief.enqueue(**world.latch().data)
    start_worker(world)
    wait_until(result, "FAILED")
    assert [error.exception_class.__name__ for error in result.errors] == ["HandlerTimeout"]


def test_results_follow_a_flush_a_restore_and_a_reapply(world):
    before = tasks.exactly_once.enqueue(n=0)
    world.relay()
    world.flush()
    restore = world.back_up()
    after = tasks.exactly_once.enqueue(n=1)
    world.burst()
    restore()
    assert status_of(before) == "READY"
    world.burst()
    with pytest.raises(TaskResultDoesNotExist):
        after.refresh()
    world.command("stream_dlq", "replay", "--all")
    world.command("stream_replay", "tasks.default", "default", "--since", "1h", "--reapply")
    world.burst()
    assert ([status_of(before), status_of(after)], world.effects()) == (["SUCCESSFUL"] * 2, [0, 1])
    assert "accounted for" in world.command("stream_audit")


def test_old_results_go_but_a_business_id_and_a_dead_letters_result_stay(world):
    once = tasks.plain.using(business_id=1)
    done, unique, failed = (
        tasks.plain.enqueue(n=0),
        once.enqueue(n=1),
        tasks.log_in.enqueue("a", "b"),
    )
    world.burst()
    waiting = tasks.echo.using(run_after=timezone.now() + dt.timedelta(days=60)).enqueue()
    TaskRecord.objects.exclude(finished_at=None).update(finished_at=0)
    world.burst()
    for result in (done, unique):
        with pytest.raises(TaskResultDoesNotExist):
            result.refresh()
    assert (status_of(failed), status_of(waiting)) == ("FAILED", "READY")
    assert once.enqueue(n=2).id == unique.id
    world.burst()
    assert sorted(world.effects()) == [0, 1]


def test_results_go_with_an_erased_key(world):
    # Not "ada": that is hex, and turns up by chance in the IDs that stay.
    done = tasks.echo.using(key="mia").enqueue("mia@example.com")
    world.burst()
    waiting = tasks.plain.using(key="mia").enqueue(n=1, to="mia@example.com")
    with pytest.raises(CommandError, match="--force"):
        world.command("stream_erase", "--key", "mia")
    world.command("stream_erase", "--key", "mia", "--force")
    world.burst()
    assert "mia" not in json.dumps(list(TaskRecord.objects.values()), default=str)
    assert world.effects() == []
    for result in (done, waiting):
        with pytest.raises(TaskResultDoesNotExist):
            result.refresh()


# The admin

LIST = "/admin/streams_app/taskrecord/"


def decide(client, action, *results, page=LIST, rows=None):
    rows = rows or TaskRecord.objects.filter(event_id__in=[result.id for result in results])
    form = {"action": action, "index": 0, "_selected_action": [row.id for row in rows]}
    return client.post(page, form | {"as_of": 9 * 10**15}, follow=True)


def test_the_admin_filters_and_masks(world, boss):
    tasks.log_in.enqueue("ada", "hunter2-hunter2")
    tasks.echo.using(queue_name="other").enqueue("<b>")
    world.burst()
    tasks.add.enqueue(1, 2)

    def names(**query):
        return [row.type.split(".")[-1] for row in boss.get(LIST, query).context["cl"].result_list]

    assert [names(status=s) for s in ("FAILED", "SUCCESSFUL", "READY")] == [
        ["log_in"],
        ["echo"],
        ["add"],
    ]
    assert names(queue="other") == names(type="tests.probe.tasks.echo") == ["echo"]
    failed, done, _ = TaskRecord.objects.order_by("id")
    assert names(q=f" {failed.event_id} ") == ["log_in"]
    letter = f"/admin/streams_app/deadletter/{DeadLetter.objects.get().id}/change/"
    for page in (f"{LIST}{failed.id}/change/", letter):
        text = boss.get(page).text
        assert "ada may not use ********" in text and "hunter2" not in text
    assert boss.get(f"{LIST}{done.id}/change/").text.count("&lt;b&gt;") == 2


def test_the_admin_runs_a_failed_task_again_and_cancels_one_that_has_not_started(world, boss):
    failed, done = tasks.plain.enqueue(n=0, fails=1), tasks.plain.enqueue(n=1)
    world.burst()
    once, later = tasks.plain.using(business_id=1), timezone.now() + dt.timedelta(days=1)
    sent, delayed, other = (
        once.enqueue(n=2),
        *(tasks.plain.using(run_after=later).enqueue(n=3) for _ in "ab"),
    )
    world.relay()
    assert "Tasks cancelled: 2." in decide(boss, "cancel", failed, done, sent, delayed).text
    assert "Tasks queued again: 1." in decide(boss, "replay", failed, done, sent).text
    rows = OutboxEvent.objects.filter(event_id=other.id)
    decide(boss, "cancel", page="/admin/streams_app/scheduledevent/", rows=rows)
    once.enqueue(n=4)
    world.burst()
    testing.drain(skip=dt.timedelta(days=2))
    assert (sorted(world.effects()), status_of(failed)) == ([0, 0, 1, 4], "SUCCESSFUL")
    for result in (sent, delayed, other):
        assert (status_of(result), result.errors[0].traceback) == ("FAILED", "Cancelled by admin.")


def test_a_viewer_can_change_no_task(world, client, django_user_model):
    viewer = django_user_model.objects.create(username="viewer", is_staff=True)
    client.force_login(viewer)
    assert client.get(LIST).status_code == 403
    viewer.user_permissions.set(
        viewer.user_permissions.model.objects.filter(codename="view_taskrecord")
    )
    decide(client, "cancel", result := tasks.echo.enqueue())
    assert (client.get(LIST).status_code, status_of(result)) == (200, "READY")


# What the backend added to `Stream`


def test_on_start_commits_before_the_handlers_transaction_and_can_fail_it(world):
    def on_start(event):
        Effect.objects.create(group="started", n=1 // event.data["n"])

    (stream := Stream("s")).handler("t", group="g", on_start=on_start, max_attempts=1)(
        lambda e: {}[0]
    )
    for n in (0, 1):
        stream.publish("t", {"n": n})
    world.burst()
    causes = [cause.split()[0] for cause in DeadLetter.objects.values_list("cause", flat=True)]
    assert (world.effects("started"), sorted(causes)) == ([1], ["KeyError", "ZeroDivisionError"])


def test_a_fallback_gets_only_what_no_other_handler_does(world):
    stream, seen = Stream("s"), []
    stream.handler("*", group="g", fallback=True)(lambda event: seen.append(event.type))
    stream.handler("a", "b.*", group="g")(lambda event: None)
    for name in ("a", "b.c", "d"):
        stream.publish(name, {})
    world.command("check")
    testing.drain()
    assert seen == ["d"]
