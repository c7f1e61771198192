"""A private PostgreSQL server on a free loopback port."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path

USER, PASSWORD = "foldrun", "pw-7c41e9d0b2"


def programs() -> Path | None:
    """Debian keeps the server's programs off PATH."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((file.parent for file in installed), key=lambda bin: float(bin.parent.name), default=None)


def available() -> bool:
    return programs() is not None and find_spec("psycopg") is not None


def ask(url: str, sql: str) -> list[tuple]:
    """Run SQL on a connection of its own, past foldrun."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


class Postgres:
    """Logs to `folder`. The data is elsewhere, since root's folders are closed to the server's user."""

    def __init__(self, folder: Path) -> None:
        self.log = Path(folder) / "postgres.log"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self._user = "postgres" if os.geteuid() == 0 else None  # the server refuses to be root
        self._home = tempfile.TemporaryDirectory(prefix="foldrun-postgres-")
        self._data = Path(self._home.name) / "data"
        if self._user:
            shutil.chown(self._home.name, self._user)

    def __enter__(self) -> "Postgres":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop("immediate")
        self._home.cleanup()

    def start(self) -> None:
        if not self._data.exists():
            (secret := self._data.with_name("password")).write_text(PASSWORD)
            secret.chmod(0o644)
            self._run(
                "initdb", "-U", USER, "-A", "md5", f"--pwfile={secret}", "-E", "UTF8", "--no-locale", "-N"
            )
        settings = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -N 300"
        # Tests crash the server and never the machine, so its writes need not reach the disk.
        self._run("pg_ctl", "start", "-w", "-o", f"{settings} -c fsync=off -c full_page_writes=off")

    def stop(self, mode: str = "fast") -> None:
        """The mode `immediate` is a crash: the next start recovers from the log."""
        if (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "-w", "-m", mode)

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def new_database(self) -> str:
        ask(self._url("postgres"), f"CREATE DATABASE {(name := f'test_{uuid.uuid4().hex}')}")
        return self._url(name)

    def drop_database(self, url: str) -> None:
        ask(self._url("postgres"), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _url(self, database: str) -> str:
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def _run(self, program: str, *args: str) -> None:
        folder = programs()
        assert folder, "PostgreSQL is not installed"
        with self.log.open("a") as log:
            done = subprocess.run(
                [folder / program, "-D", self._data, *args],
                user=self._user,
                cwd=self._home.name,
                env={"PATH": os.environ["PATH"]},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=False,
            )
        assert done.returncode == 0, self.log.read_text()[-2000:]
