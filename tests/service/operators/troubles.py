"""A custom operator that holds, breaks or probes a job, for workers that list this module."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch


def _tried(action):
    try:
        action()
    except OSError:
        return "refused"
    return "allowed"


@torch.library.custom_op("troubles::act", mutates_args=())
def act(x: torch.Tensor, action: str, argument: str) -> torch.Tensor:
    if action == "hold" and Path(argument).exists():
        helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(f"holding {os.getpid()} {helper.pid}", file=sys.stderr, flush=True)
        while Path(argument).exists():
            time.sleep(0.05)
    elif action == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "hog":
        hoard = []
        for _ in range(80):
            hoard.append(torch.ones(2**23))
            time.sleep(0.01)
        time.sleep(600)
    elif action == "fill":
        with Path("work/filler").open("wb", buffering=0) as file:
            for _ in range(int(argument)):
                file.write(bytes(2**20))
        time.sleep(600)
    elif action == "probe":
        path, port, pid = argument.split(",")
        found = {
            "read": _tried(Path(path).read_bytes),
            "connect": _tried(lambda: socket.create_connection(("127.0.0.1", port)).close()),
            "environ": _tried(Path(f"/proc/{pid}/environ").read_bytes),
            "settings": sorted(name for name in os.environ if name.startswith("GRAPHLATHE_")),
        }
        raise RuntimeError(f"probed {found}")
    return x + 1


act.register_fake(lambda x, action, argument: torch.empty_like(x))
