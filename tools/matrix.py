"""`make test-all`: the suite on the other databases, topologies and library versions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST = ["django==5.2", "redis==6.0.0"]
USED_PRIVATELY = ["django", "asgiref", "redis", "psycopg[binary,pool]"]
MORE_SEEDS = {"TEST_TWIN_SEEDS": "1000", "TEST_WALKS": "16"}
VERSIONS = (
    "import django, platform, redis; print(f'Python {platform.python_version()}, '"
    "f'Django {django.__version__}, redis-py {redis.__version__}')"
)


def succeeds(*command: object) -> bool:
    return subprocess.run([str(part) for part in command], capture_output=True).returncode == 0


def conda_program(package: str, name: str) -> str | None:
    """Install from conda-forge, if micromamba is here and the package exists for this machine."""
    prefix = ROOT / f".venv-conda-{name}"
    if not (prefix / "bin" / name).exists() and shutil.which("micromamba"):
        print(f"Trying to install {package} from conda-forge into {prefix.name}", flush=True)
        succeeds("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", package)
    return str(prefix / "bin" / name) if (prefix / "bin" / name).exists() else None


def newest_servers() -> Path | None:
    """The `usr` folder of Debian unstable's servers, or None on a system without apt."""
    folder = ROOT / ".venv-servers"
    if not (folder / "ready").exists() and shutil.which("apt-get"):
        subprocess.run([ROOT / "tools/ensure.sh", "patchelf"], check=True)
        subprocess.run([ROOT / "tools/unpack_servers.sh", folder], check=True)
    return folder / "usr" if (folder / "ready").exists() else None


def python_for_django_6() -> str:
    found = filter(None, (shutil.which(f"python3.{minor}") for minor in (14, 13, 12)))
    python = next((path for path in found if succeeds(path, "-c", "import ensurepip")), None)
    python = python or conda_program("python=3.14", "python")
    if python is None:
        sys.exit("Django 6 needs Python 3.12 or newer. Put one, or micromamba, on the PATH.")
    return python


def environment(name: str, python: str, pins: list[str]) -> Path:
    folder = ROOT / f".venv-{name}"
    subprocess.run([python, "-m", "venv", folder], check=True)
    install = [
        str(folder / "bin/pip"),
        "install",
        "--quiet",
        "-r",
        "requirements.txt",
        "mysqlclient",
        "psycopg2-binary",
    ]
    subprocess.run([*install, *pins], cwd=ROOT, check=True)
    return folder


def run_compatibility() -> str:
    folder = environment("compat", sys.executable, ["-r", "tests/compat/requirements.txt"])
    options = ["--ds", "tests.compat.settings", "--confcutdir", "tests/compat"]
    command = [str(folder / "bin/pytest"), "-q", *options, "tests/compat/packages.py"]
    failed = subprocess.run(command, cwd=ROOT).returncode
    return f"{'FAILED' if failed else 'passed':<8} compat"


def run_prereleases() -> int:
    """A second install goes past the upper bounds, which pip only complains of."""
    folder = environment("prereleases", python_for_django_6(), [])
    install = [str(folder / "bin/pip"), "install", "--upgrade", "--pre", *USED_PRIVATELY]
    subprocess.run(install, check=True)
    return subprocess.run([str(folder / "bin/pytest"), "-q", "-n", "3"], cwd=ROOT).returncode


def main(only: list[str]) -> int:
    if only == ["prereleases"]:
        return run_prereleases()
    oldest = environment("oldest", sys.executable, OLDEST)
    middle = environment("django60", python_for_django_6(), ["django==6.0.*", "redis==7.*"])
    newest = environment("newest", python_for_django_6(), ["--upgrade", "django==6.1.*", "redis"])
    runs = {
        "oldest": (oldest, {}),
        "newest": (newest, {}),
        "sqlite": (middle, {"TEST_DATABASE": "sqlite"}),
        "mariadb": (newest, {"TEST_DATABASE": "mariadb"}),
        "pgbouncer": (newest, {"TEST_DATABASE": "pgbouncer"}),
        "psycopg2": (oldest, {"TEST_PSYCOPG2": "1"}),
        "cluster": (newest, {"TEST_REDIS": "cluster"}),
        "sentinel": (newest, {"TEST_REDIS": "sentinel"}),
        "oldest-cluster": (oldest, {"TEST_REDIS": "cluster", "TEST_DATABASE": "mariadb"}),
    }
    results = []
    if usr := newest_servers():
        path = f"{usr / 'lib/postgresql/18/bin'}{os.pathsep}{os.environ['PATH']}"
        redis, valkey = ({"REDIS_SERVER": f"{usr}/bin/{n}-server"} for n in ("redis", "valkey"))
        runs["postgres18-redis8"] = (newest, {"PATH": path, **redis})
        runs["mysql-valkey"] = (
            newest,
            {"TEST_DATABASE": "mysql", "MYSQL_BASEDIR": str(usr), **valkey},
        )
    else:
        results.append("NOT RUN  MySQL, PostgreSQL 18, Redis 8 and Valkey: they come from Debian")
    for name, (folder, variables) in runs.items():
        if only and name not in only:
            continue
        print(f"\n== {name}", flush=True)
        selection = ["-m", "not once"] if variables else []
        selection += ["--cov", "--cov-report=term:skip-covered"] if name == "newest" else []
        command = [str(folder / "bin/pytest"), "-q", "-n", "3", *selection]
        failed = subprocess.run(
            command, cwd=ROOT, env=os.environ | variables | MORE_SEEDS
        ).returncode
        versions = subprocess.check_output([folder / "bin/python", "-c", VERSIONS], text=True)
        results.append(f"{'FAILED' if failed else 'passed':<8} {name} ({versions.strip()})")
    if not only or "compat" in only:
        results.append(run_compatibility())
    print("", *results, sep="\n")
    return int(any(result.startswith("FAILED") for result in results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
