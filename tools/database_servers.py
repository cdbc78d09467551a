"""Databases. Each makes empty databases and gives their entry for `DATABASES`."""

import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psycopg

from tools.processes import HOST, Server, program


class SQLite(Server):
    """Only a folder. Django's default options are kept, since users keep them too."""

    def start(self) -> None:
        pass

    def create(self, name: str) -> dict[str, Any]:
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(self.folder / f"{name}.sqlite3"),
        }


class PostgreSQL(Server):
    refuses_root = True
    stop_signal = signal.SIGQUIT  # No checkpoint, so the next start is a crash recovery.

    def __init__(self, *settings: str, durable: bool = False) -> None:
        super().__init__()
        self.settings = ["max_connections=300", *settings, *([] if durable else ["fsync=off"])]
        self._programs = Path(program("initdb")).resolve().parent

    def command(self) -> Sequence[object]:
        if not (self.folder / "data").exists():
            options = ("-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
            self.run(self._programs / "initdb", "-D", "data", *options)
        settings = [part for setting in self.settings for part in ("-c", setting)]
        return [
            self._programs / "postgres",
            "-D",
            "data",
            "-h",
            HOST,
            "-p",
            self.port,
            "-k",
            "",
            *settings,
        ]

    def connect(self, name: str = "postgres") -> "psycopg.Connection[Any]":
        return psycopg.connect(
            host=HOST, port=self.port, user="postgres", dbname=name, autocommit=True
        )

    def back_up(self, *, replica: bool = False) -> "PostgreSQL":
        """A server that is yet to be started, with a copy of this one's files."""
        copy = PostgreSQL(*self.settings, durable=True)
        options = ["-c", "fast", "--no-sync", "--no-manifest", *(["-R"] if replica else [])]
        address = ("-h", HOST, "-p", self.port, "-U", "postgres")
        copy.run(self._programs / "pg_basebackup", "-D", "data", *address, *options)
        return copy

    def dump(self, name: str) -> bytes:
        address = ("-h", HOST, "-p", str(self.port), "-U", "postgres")
        return subprocess.check_output([self._programs / "pg_dump", *address, name])

    def replace_with(self, other: "PostgreSQL") -> None:
        """Crash, and come back at the same address with the other's files."""
        self.stop()
        other.stop()
        (self.folder / "data").rename(other.folder / "replaced")
        (other.folder / "data").rename(self.folder / "data")
        self.start()
        other.close()

    def ask(self, sql: str) -> Any:
        with self.connect() as connection:
            cursor = connection.execute(sql)
            return cursor.description and (cursor.fetchone() or [None])[0]

    def answers(self) -> bool:
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def create(self, name: str) -> dict[str, Any]:
        with self.connect() as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            connection.execute(f"CREATE DATABASE {name}")
        address = {"HOST": HOST, "PORT": self.port, "USER": "postgres"}
        return {"ENGINE": "django.db.backends.postgresql", "NAME": name, **address}


class _Listener(Server):
    refuses_root = True

    def answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class PgBouncer(_Listener):
    """PostgreSQL behind a pool in transaction mode."""

    def __init__(self) -> None:
        super().__init__()
        self.postgres = PostgreSQL()

    def command(self) -> Sequence[object]:
        if self.postgres.process is None:
            self.postgres.start()
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
            "max_client_conn = 500\n"
        )
        return [program("pgbouncer"), "pgbouncer.ini"]

    def create(self, name: str) -> dict[str, Any]:
        return self.postgres.create(name) | {"PORT": self.port, "DISABLE_SERVER_SIDE_CURSORS": True}

    def close(self) -> None:
        super().close()
        self.postgres.close()


class MariaDB(_Listener):
    stop_signal = signal.SIGTERM
    options: Sequence[str] = ()

    def command(self) -> Sequence[object]:
        common = ("--no-defaults", f"--datadir={self.folder / 'data'}", f"--tmpdir={self.folder}")
        if not (self.folder / "data").exists():
            self.run(
                program("mariadb-install-db"), *common, "--auth-root-authentication-method=normal"
            )
        return [
            *(program("mariadbd"), *common, f"--bind-address={HOST}", f"--port={self.port}"),
            *(f"--socket={self.folder / 'socket'}", "--innodb-flush-log-at-trx-commit=2"),
            *self.options,
        ]

    def _client(self) -> object:
        return program("mariadb")

    def create(self, name: str) -> dict[str, Any]:
        statement = f"CREATE DATABASE {name} CHARACTER SET utf8mb4"
        socket_path = os.fspath(self.folder / "socket")
        self.run(self._client(), "--no-defaults", "-S", socket_path, "-u", "root", "-e", statement)
        address = {"HOST": HOST, "PORT": self.port, "USER": "root"}
        return {"ENGINE": "django.db.backends.mysql", "NAME": name, **address}


class MySQL(MariaDB):
    """MariaDB installs a `mysqld` too, so this one is taken from under `MYSQL_BASEDIR`."""

    def command(self) -> Sequence[object]:
        base = Path(os.environ["MYSQL_BASEDIR"])
        server = (
            *(base / "sbin/mysqld", "--no-defaults", f"--basedir={base}", "--secure-file-priv="),
            *(f"--datadir={self.folder / 'data'}", f"--tmpdir={self.folder}"),
        )
        if not (self.folder / "data").exists():
            self.run(*server, "--initialize-insecure")
        return [
            *(*server, f"--bind-address={HOST}", f"--port={self.port}", "--mysqlx=OFF"),
            *(f"--socket={self.folder / 'socket'}", "--innodb-flush-log-at-trx-commit=2"),
            *("--skip-log-bin", *self.options),
        ]

    def answers(self) -> bool:
        return (self.folder / "socket").exists() and super().answers()

    def _client(self) -> object:
        return Path(os.environ["MYSQL_BASEDIR"], "bin/mysql")


DATABASES = {
    "sqlite": SQLite,
    "postgres": PostgreSQL,
    "pgbouncer": PgBouncer,
    "mariadb": MariaDB,
    "mysql": MySQL,
}
