"""Throwaway Postgres, Redis, S3 and Graphlathe processes, all on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import httpx
import psutil
import psycopg
import pytest

from tests.support import require_program

KEY = "glk_only-for-throwaway-servers"
GRAPHLATHE = [sys.executable, "-c", "from graphlathe_cli.main import main; main()"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=120, ignoring=()):
    """Wait for `condition` to return something true, and return that."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(*ignoring):
            if found := condition():
                return found
        time.sleep(0.05)
    raise TimeoutError(f"still waiting after {seconds} s")


def gone(*pids, seconds=20):
    def alive(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return until(lambda: not any(map(alive, pids)), seconds)


def environment(**settings):
    """This process's environment, with `settings` in place of any that point at a real service."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("GRAPHLATHE_", "AWS_"))}
    return kept | {
        name if name.isupper() else f"GRAPHLATHE_{name.upper()}": str(value)
        for name, value in settings.items()
    }


class Process:
    """A program that can be stopped, killed and started again. Its output goes to `log`."""

    stop_signal = signal.SIGTERM

    def __init__(self, command, log, **options):
        self.command, self.log, self.options = [*map(str, command)], Path(log), options
        self.process = None

    def ready(self):
        return True

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, **self.options)

        def started():
            assert self.process.poll() is None, self.log.read_text()
            return self.ready()

        try:
            until(started, ignoring=(OSError, httpx.TransportError, psycopg.OperationalError))
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        self.process.send_signal(self.stop_signal)
        try:
            return self.process.wait(30)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


class Postgres(Process):
    stop_signal = signal.SIGINT  # Does not wait for clients.

    def __init__(self):
        initdb, postgres = require_program("initdb"), require_program("postgres")
        # Postgres refuses to run as root, and pytest's folders are closed to other users.
        self.folder = Path(tempfile.mkdtemp(prefix="graphlathe-postgres-"))
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(self.folder, "nobody")
        data, self.port = self.folder / "data", free_port()
        create = [initdb, "-D", data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, cwd="/", **user)
        command = [postgres, "-D", data, "-p", self.port, "-h", "127.0.0.1", "-k", "", "-F"]
        super().__init__(command, self.folder / "log", cwd="/", **user)
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}"

    def ready(self):
        psycopg.connect(self.url).close()
        return True

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{uuid4().hex}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


class Redis(Process):
    def __init__(self, folder, *more):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        command = [require_program("redis-server"), "--bind", "127.0.0.1", "--port", self.port]
        super().__init__(
            [*command, "--save", "", "--dir", folder, *more], Path(folder, "redis.log")
        )

    def ready(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True


class Server(Process):
    """`graphlathe serve`. Without a `broker_url` it is the whole service."""

    def __init__(self, folder, **settings):
        self.folder, self.port = Path(folder), free_port()
        self.url, self.key = f"http://127.0.0.1:{self.port}", KEY
        self.data_dir = self.folder / "data"
        defaults = {"api_key": KEY, "data_dir": self.data_dir, "lock_dir": self.folder / "locks"}
        env = environment(**defaults | settings)
        super().__init__(
            [*GRAPHLATHE, "serve", "--port", self.port], self.folder / "serve.log", env=env
        )
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120
        )

    def ready(self):
        return self.http.get("/healthz").is_success

    def run(self, *arguments):
        """Run another command, such as `keys create`, with this server's settings."""
        return subprocess.run(
            [*GRAPHLATHE, *arguments], capture_output=True, text=True, **self.options
        )


class Worker(Process):
    """`graphlathe worker`, with a data folder of its own."""

    def __init__(self, folder, *arguments, **settings):
        folder = Path(folder)
        env = environment(**{"data_dir": folder / "data", "lock_dir": folder / "locks"} | settings)
        super().__init__([*GRAPHLATHE, "worker", *arguments], folder / "worker.log", env=env)


class S3(Process):
    """SeaweedFS with one bucket. `settings` point a Graphlathe process at it and nowhere else."""

    stop_signal = signal.SIGKILL

    def __init__(self, folder):
        self.weed, self.port, self.master = require_program("weed"), free_port(), free_port()
        ports = {"master.port": self.master, "s3.port": self.port, "s3.port.iceberg": 0}
        ports |= {f"{part}.port": free_port() for part in ("volume", "filer")}
        ports |= {f"{part}.port.grpc": free_port() for part in ("master", "volume", "filer", "s3")}
        self.master = f"127.0.0.1:{self.master}.{ports['master.port.grpc']}"
        self.settings = {
            "storage_url": "s3://graphlathe",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "throwaway",
            "AWS_SECRET_ACCESS_KEY": "throwaway-secret",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{self.port}",
        }
        command = [self.weed, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.peers=none", "-volume.minFreeSpace=0"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.electionTimeout=1s"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        env = environment(**self.settings)
        super().__init__(command, Path(folder, "weed.log"), cwd=folder, env=env)

    def ready(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        script = "s3.bucket.create -name graphlathe\ns3.bucket.list\n"
        shell = [self.weed, "shell", f"-master={self.master}"]
        listing = subprocess.run(shell, input=script, capture_output=True, text=True, timeout=60)
        return "size:" in listing.stdout


class SmallDisk(Process):
    """A file system of `size` bytes at `folder`, for the processes that are `given` it."""

    def __init__(self, folder, size):
        self.folder = folder
        folder.mkdir(parents=True)
        mount = f'mount -t tmpfs -o size={size} none "$0" && echo ready && exec "$@"'
        private = [require_program("unshare"), "-Urm", "sh", "-c", mount, folder]
        if subprocess.run([*private, "true"], capture_output=True).returncode:
            pytest.skip("this user may not make a mount namespace")
        super().__init__([*private, "cat"], f"{folder}.log", stdin=subprocess.PIPE)

    def ready(self):
        self.seen = Path(f"/proc/{self.process.pid}/root{self.folder}")
        return "ready" in self.log.read_text()

    def given(self, process):
        enter = ["-U", "-m", "--preserve-credentials", "-t", str(self.process.pid)]
        process.command[:0] = [require_program("nsenter"), *enter]
        return process

    @contextmanager
    def filled(self, leaving=0):
        """By another program, as far as the service can tell."""
        filler = self.seen / "filler"
        excess = shutil.disk_usage(self.seen).free - leaving
        with filler.open("wb", buffering=0) as file, suppress(OSError):
            while excess > 0:
                excess -= file.write(bytes(min(excess, 2**20)))
        try:
            yield
        finally:
            filler.unlink()
