"""A worker is a fresh interpreter: how it starts, what ends with it, and its terminal."""

import os
import signal
import subprocess
import sys
import termios
import urllib.error

import psutil
import pytest

from streams_app.models import DeadLetter, StoredEvent
from tests.terminal import Terminal
from tests.world import ROOT, get, on_postgres, publish_numbers
from tools.processes import free_port, wait_for

pytestmark = [pytest.mark.once, on_postgres]
IN_WORKERS = "import os, sys, time\nif 'STREAMS_APP_WORKER' in os.environ:\n"


def health(port):
    try:
        return get(port, "/healthz")
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pids_in(path, count):
    wait_for(lambda: path.exists() and len(path.read_text().split()) >= count, "its programs")
    return list(map(int, path.read_text().split()))


def kill_a_worker(world):
    os.kill(pid := world.effects(column="pid")[-1], signal.SIGKILL)
    return pid


def test_workers_share_no_socket_or_seed_and_keep_the_threads_of_start_up(world):
    notes = world.folder / "notes"
    code = f"""
import os, random, socket, threading
from streams_app import signals
link = socket.create_server(("127.0.0.1", 0))
number = random.Random()
def start():
    global thread
    (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
start()
os.register_at_fork(after_in_child=start)
def note(**kwargs):
    with open({str(notes)!r}, "a") as file:
        print(link.getsockname()[1], number.random(), thread.is_alive(), file=file)
signals.event_processed.connect(note)
"""
    stream, latch = world.declare(), world.latch()
    worker = world.worker("--processes", 2, environment=world.at_import(code))
    wait_for(lambda: worker.log.count("serves s/g") == 2)
    publish_numbers(stream, range(2), keys=2, **latch.data)
    latch.entered(2)
    latch.open()
    wait_for(lambda: notes.exists() and len(notes.read_text().splitlines()) == 2)
    ports, draws, threads = zip(*map(str.split, notes.read_text().splitlines()), strict=True)
    assert (len(set(ports)), len(set(draws)), threads) == (2, 2, ("True", "True"))


LAUNCHERS = {
    "manage.py with options and set-up of its own": """
os.environ.pop("DJANGO_SETTINGS_MODULE", "")
os.chdir("/")
sys.argv += ["--settings", "tests.settings", "--pythonpath", ROOT]
from django.core.management import execute_from_command_line
execute_from_command_line()
""",
    "another program, which runs once": """
open(__file__ + ".once", "x").close()
sys.path.append(ROOT)
import django
django.setup()
django.core.management.call_command("stream_consume", "--group", "g")
""",
    "settings that only the program has": """
os.environ.pop("DJANGO_SETTINGS_MODULE", "")
sys.path.append(ROOT)
import django, django.conf, tests.settings as own
django.conf.settings.configure(**{k: v for k, v in vars(own).items() if k.isupper()})
django.setup()
django.core.management.call_command("stream_consume")
""",
}


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(name, marks=[pytest.mark.slow] * bool(place))
        for place, name in enumerate(LAUNCHERS)
    ],
)
def test_a_worker_loads_the_project_as_its_command_did(world, launcher):
    script = world.folder / "launch.py"
    start = f"import os, sys, django.core.management\nROOT = {str(ROOT)!r}\n"
    script.write_text(start + LAUNCHERS[launcher])
    world.declare(function="note_the_python_path").publish("t", {})
    arguments = ["stream_consume"] * launcher.startswith("manage.py")
    worker = world.spawn(*arguments, script=script, environment={"PYTHONPATH": "/usual"})
    world.wait_for_effects(1)
    assert (world.effects(column="type"), worker.stop()) == (["/usual"], 0)


@pytest.mark.parametrize(
    ("broken", "shown"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        pytest.param(
            "from streams_app.runtime import preflight; preflight.is_migrated = lambda _: False",
            "could not start. The streams_app tables",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_after_a_bad_deploy_the_running_workers_go_on(world, broken, shown):
    stream, port = world.declare(), free_port()
    worker = world.worker("--processes", 2, "--listen", port, environment=world.at_import(""))
    wait_for(lambda: worker.log.count("serves s/g") == 2)
    publish_numbers(stream, [0])
    world.wait_for_effects(1)
    worker.logged("processed")
    world.at_import(broken)
    kill_a_worker(world)
    worker.logged(shown).logged("The next try is in 2 s")
    assert health(port) == "503 a worker cannot start\n"
    publish_numbers(stream, [1], keys=2)
    world.relay()
    world.wait_for_effects(2)
    world.at_import("")
    wait_for(lambda: health(port) == "ok\n")
    assert worker.stop() == 0


@pytest.mark.slow
def test_health_returns_if_the_process_that_could_not_start_is_not_needed_again(world):
    loaded = str(world.folder / "loaded")
    code = f"""
import os, time
from streams_app.runtime import child, supervisor
note, new_worker, suspects = supervisor.Supervisor._note, child.Child._new_worker, [True]
def note_suspects_once(self, process, report, before):
    note(self, process, report, before)
    if report.started and suspects:
        self._suspects_due, self._spare_until = suspects.pop(), float("inf")
    if before is None and any(other.is_isolated for other in self._processes):
        open({loaded!r}, "w").close()
def fail_beside_a_loaded_spare(self):
    while self.assignment.worker.isolated:
        os._exit(1) if os.path.exists({loaded!r}) else time.sleep(0.05)
    return new_worker(self)
supervisor.Supervisor._note = note_suspects_once
child.Child._new_worker = fail_beside_a_loaded_spare
"""
    world.declare()
    worker = world.worker("--listen", port := free_port(), environment=world.at_import(code))
    worker.logged("while it was starting")
    wait_for(lambda: health(port) == "ok\n")


@pytest.mark.slow
def test_a_start_that_hangs_is_replaced_and_shows_where(world):
    once = str(world.folder / "once")
    code = f"""
from streams_app.runtime import supervisor
supervisor.LONGEST_START = 0
{IN_WORKERS}
    def stalled_here():
        if not os.path.exists({once!r}):
            open({once!r}, "w").close()
            time.sleep(600)
    stalled_here()
"""
    world.declare().publish("t", {})
    worker = world.worker(environment=world.at_import(code))
    world.wait_for_effects(1)
    assert "in stalled_here" in worker.log and "s while it was starting" in worker.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_start_that_hangs(world, number):
    world.declare()
    code = f"{IN_WORKERS}    print('hanging', flush=True); time.sleep(600)"
    worker = world.worker(environment=world.at_import(code)).logged("hanging")
    worker.signal_all(number)
    assert (worker.wait(), worker.log) == (0, "hanging\n")


@pytest.mark.slow
def test_a_thread_that_is_stuck_outside_a_handler_has_its_worker_replaced(world):
    code = """
import time
from streams_app import signals
from streams_app.runtime import stalls
stalls.STUCK_AFTER, stalls._LOOKS = 1, 4
def stalled_here(event, **kwargs):
    time.sleep(600 * (event.data["n"] == 0))
signals.event_processed.connect(stalled_here)
"""
    publish_numbers(world.declare(), range(2))
    worker = world.worker(environment=world.at_import(code))
    world.wait_for_effects(2, seconds=25)
    assert "in stalled_here" in worker.log and "This worker is replaced" in worker.log
    assert len(set(world.effects(column="pid"))) == 2


def test_beside_a_hang_the_worker_goes_on_until_it_is_replaced(world):
    hang, quick = world.latch(), world.declare("quick", "quick")
    world.declare(timeout=0.5, backoff=[3600]).publish("t", hang.data)
    worker = world.worker(environment=world.at_import(""))
    hang.entered()
    go = str(world.folder / "go")
    world.at_import(f"{IN_WORKERS}    while not os.path.exists({go!r}): time.sleep(0.05)")
    worker.logged("ran past its timeout")
    publish_numbers(quick, range(3))
    world.wait_for_effects(3, "quick")
    open(go, "w").close()
    wait_for(lambda: not is_running(world.effects("quick", "pid")[0]))
    assert "ERROR" not in worker.log


@pytest.mark.slow
def test_reload_sees_an_edit_that_is_made_while_the_old_worker_finishes(world):
    announce = """
from streams_app.runtime import child
wait = child.wait_for_assignment
child.wait_for_assignment = lambda *given: print("a spare waits", flush=True) or wait(*given)
"""
    long_job = world.latch()
    world.declare().publish("t", long_job.data)
    worker = world.worker("--reload", environment=world.at_import(""))
    long_job.entered()
    wait_for(lambda: "Stopping" in worker.log or not world.at_import(announce))
    worker.logged("a spare waits")
    world.at_import("print('the last edit', flush=True)")
    long_job.open()
    worker.logged("the last edit")


@pytest.mark.parametrize("function", ["run_a_program", "await_a_program"])
@pytest.mark.slow
def test_a_program_ends_with_the_call_that_timed_out_on_it(world, function):
    long_job, pids = world.latch(), world.folder / "pids"
    world.declare("jobs", "job").publish("t", long_job.data)  # So that the worker lives on.
    stream = world.declare(function=function, atomic=False, timeout=1, backoff=[3600])
    world.worker()
    long_job.entered()
    stream.publish("t", {"pids": str(pids)})
    started = pids_in(pids, 2)
    assert wait_for(StoredEvent.objects.first).cause.startswith("HandlerTimeout")
    wait_for(lambda: not any(map(is_running, started)))


WITHOUT_LINUX = """
import os
from streams_app.core import operating_system
operating_system.adopt_orphans = lambda: False
vars(os).pop("memfd_create", None)
"""


@pytest.mark.parametrize(
    ("ending", "system"),
    [
        ("worker is killed", ""),
        ("supervisor is killed", ""),
        pytest.param("stop", "", marks=pytest.mark.slow),
        pytest.param("worker is killed", WITHOUT_LINUX, id="as on other systems"),
    ],
)
@pytest.mark.sampled(3)
def test_what_a_handler_leaves_behind_ends_with_its_worker(world, ending, system):
    pids = world.folder / "pids"
    data = {"pids": str(pids), "also_bare": not system}
    world.declare(function="leave_programs_behind").publish("t", data)
    worker = world.worker(environment=world.at_import(system))
    world.wait_for_effects(1)
    started = pids_in(pids, 3 + (not system))
    assert all(map(is_running, started))
    if ending == "worker is killed":
        kill_a_worker(world)
    else:
        worker.signal(signal.SIGTERM if ending == "stop" else signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, started)))
    if ending == "worker is killed" and not system:  # No zombie stays either.
        wait_for(lambda: not any(map(psutil.pid_exists, started)))


def test_a_process_pool_that_stays_open_does_not_hold_up_the_stop(world):
    code = f"""{IN_WORKERS}
    import atexit, concurrent.futures, multiprocessing
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(int).result()
    atexit.register(lambda: print("at exit:", pool.submit(abs, -7).result()))
"""
    world.declare()
    worker = world.worker(environment=world.at_import(code)).logged("serves s/g")
    assert (worker.stop(), "at exit: 7" in worker.log) == (0, True)
    assert "ERROR" not in worker.log


@pytest.mark.slow
def test_no_timeout_runs_while_a_debugger_waits_and_ctrl_c_stops(world):
    stream = world.declare(function="stop_at_a_breakpoint", timeout=0.3, max_attempts=1)
    stream.publish("t", {"n": 41})
    with Terminal([sys.executable, ROOT / "manage.py", "stream_consume"], world.variables()) as tty:
        tty.shows("(Pdb) ")
        # Longer than the server would let its transaction idle.
        tty.type("import time; time.sleep(3); event.data['n'] + 1\n").shows("42")
        tty.type("continue\n")
        world.wait_for_effects(1)
        tty.type("\x03").shows("Stopping")
        assert (tty.process.wait(30), DeadLetter.objects.count()) == (0, 0)
    assert "Traceback" not in tty.screen and "WARNING" not in tty.screen


@pytest.mark.parametrize("options", [[], pytest.param(["--burst"], marks=pytest.mark.slow)])
def test_ctrl_c_twice_at_a_breakpoint_leaves_the_terminal_usable(world, options):
    world.declare(function="stop_at_a_breakpoint").publish("t", {})
    command = [sys.executable, ROOT / "manage.py", "stream_consume", *options]
    with Terminal(command, world.variables()) as tty:
        tty.shows("(Pdb) ")
        tty.type("\x03").shows("Stopping")
        assert tty.type("\x03").process.wait(30) == 130
        assert termios.tcgetattr(tty._device)[3] & termios.ECHO


def test_commands_print_utf_8_whatever_the_code_page(world):
    world.declare(max_attempts=1).publish("t", {"fails": 1}, business_id="订单")
    world.burst()
    command = world.spawn("stream_dlq", "list", environment={"PYTHONIOENCODING": "cp1252"})
    assert (command.wait(), "订单" in command.log) == (0, True)


def test_gevents_patches_are_named(world):
    world.declare()
    script = world.folder / "manage.py"
    script.write_text(
        "from gevent import monkey; monkey.patch_all()\n" + (ROOT / "manage.py").read_text()
    )
    worker = world.spawn("stream_consume", script=script, environment={"PYTHONPATH": str(ROOT)})
    assert (worker.wait(), "to wsgi.py" in worker.log) == (1, True)


@pytest.mark.once
def test_listing_the_threads_frames_does_not_deadlock_with_the_collector():
    code = """
import gc, threading
from streams_app.core.threads import stacks

def look():
    (cycle := [threading.local()]).append(cycle)
    del cycle
    gc.set_threshold(1)
    stacks()
    gc.set_threshold(700)

for _ in range(200):
    look()
assert gc.isenabled()
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=30).returncode == 0


@pytest.mark.once
def test_the_collector_does_not_run_while_another_threads_frames_are_read():
    code = """
import gc, threading
from streams_app.core.threads import stacks

def descend(depth):
    return descend(depth - 1) if depth else (arrived.set(), threading.Event().wait())

arrived, phases = threading.Event(), []
(thread := threading.Thread(target=descend, args=[300], daemon=True)).start()
arrived.wait()
gc.callbacks.append(lambda phase, info: phases.append(phase))
gc.set_threshold(10)
found = stacks([thread])
assert phases.count("start") < 5 and len(found[thread.ident]) > 300
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=30).returncode == 0
