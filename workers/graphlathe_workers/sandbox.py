"""Cuts a process off from other files, processes and the network, with no privileges needed.

Landlock and seccomp are used, not namespaces, since they also work inside a default container.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from graphlathe.catalog.runtimes import RUNTIMES

_libc = ctypes.CDLL(None, use_errno=True)
LINUX = sys.platform == "linux"

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38
_SECCOMP_FILTER = 2
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

_NEW_MOUNTS, _READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = (
    1 << 17,
    1,
    32,
    4096,
    16384,
    1 << 18,
)
_KERNEL_SETTINGS = ("/proc/sys/kernel/core_pattern", "/proc/sysrq-trigger")

# What Python, torch and a C++ compiler read. /etc is not whole, since secrets are kept there.
_SYSTEM = "/bin /lib /lib32 /lib64 /nix/store /proc /sbin /sys /usr"
_ETC = "alternatives group ld.so.cache localtime nsswitch.conf os-release passwd"
_DEVICES = "null zero random urandom"

# Architecture -> its audit number, and the numbers of the calls that the filter looks at.
_CALLS = ("socket", "socketpair", "connect", "setsid", "setpgid", "keyctl", "io_uring_setup")
_ARCHITECTURES = {
    "x86_64": (0xC000003E, (41, 53, 42, 112, 109, 250, 425)),
    "aarch64": (0xC00000B7, (198, 199, 203, 157, 154, 219, 425)),
}


def available() -> list[str]:
    """What this kernel lets us cut off, of `files`, `network` and `signals`."""
    if not LINUX:
        return []
    # A kernel with seccomp filters objects to the missing filter, not to the request.
    _prctl(_PR_SET_SECCOMP, _SECCOMP_FILTER, check=False)
    filters = ctypes.get_errno() == errno.EFAULT and platform.machine() in _ARCHITECTURES
    version = _landlock_version()
    # Version 1 forbids every rename between folders, which saving a result needs.
    offered = {"files": version >= 2, "network": filters, "signals": version >= 6}
    return [name for name, works in offered.items() if works]


def confine(
    readable: Iterable[Path], writable: Iterable[Path], hidden: Sequence[Path], gpu: bool = False
) -> None:
    """Confine this single-threaded process and all that it starts, for good.

    It may also read the system's and Python's own files, except for anything under `hidden`.
    """
    if not LINUX:
        return
    means = available()
    if gpu and "files" in means:
        _seal_kernel_settings()
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    # Root's capabilities would reach around the rest, for one into other processes' memory.
    _checked(_libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))
    if "files" in means:
        rules = [rule for path in _installation() for rule in _around(path.resolve(), hidden)]
        rules += [(path, _READ) for path in readable]
        rules += [(Path("/dev", name), _READ_FILE | _WRITE_FILE) for name in _DEVICES.split()]
        # The driver names its threads through /proc, in processes whose ids are not yet known.
        rules += [(Path("/proc"), _WRITE_FILE | _TRUNCATE)] * gpu
        _restrict_files([*rules, *((path, -1) for path in writable)])
    if "network" in means:
        _restrict_calls()


def die_with_parent(signal_number: int) -> None:
    if LINUX:
        _prctl(_PR_SET_PDEATHSIG, signal_number)


def hide_memory() -> None:
    """Keep processes of the same user out of this one's memory and environment."""
    if LINUX:
        _prctl(_PR_SET_DUMPABLE, 0)


def _seal_kernel_settings() -> None:
    """Root owns the kernel's files in /proc, so they are mounted read-only, as in a container."""
    if os.geteuid() != 0:
        return
    own = [p for p in Path("/proc").iterdir() if not p.name.isdecimal() and not p.is_symlink()]
    mount = lambda path, flags: _libc.mount(path, path, None, ctypes.c_ulong(flags), None)  # noqa: E731
    if not _libc.unshare(_NEW_MOUNTS) and not mount(b"/", _RECURSIVE | _PRIVATE):
        for path in map(bytes, own):
            mount(path, _BIND | _RECURSIVE)
            mount(path, _BIND | _REMOUNT | _READ_ONLY)
    if any(os.access(path, os.W_OK) for path in _KERNEL_SETTINGS):
        raise RuntimeError("The sandbox cannot hold a GPU job of root here. Run as another user.")


def _installation() -> Iterator[Path]:
    yield from map(Path, [*_SYSTEM.split(), sys.prefix, sys.base_prefix, *sys.path])
    yield from (row.python.parents[1] for row in RUNTIMES.values() if row.kept_apart)
    yield from (Path("/etc", name) for name in _ETC.split())
    for variable in ("LD_LIBRARY_PATH", "CUDA_HOME"):
        yield from map(Path, filter(None, os.environ.get(variable, "").split(os.pathsep)))


def _around(path: Path, hidden: Sequence[Path]) -> Iterator[tuple[Path, int]]:
    """Rules to read all of `path` but what is hidden. Landlock can only allow, never deny."""
    if path in hidden:
        return
    if not any(secret.is_relative_to(path) for secret in hidden):
        yield path, _READ
    elif path.is_dir():
        yield path, _READ_DIR
        for child in path.iterdir():
            if not child.is_symlink():
                yield from _around(child, hidden)


def _landlock_version() -> int:
    return _libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)


def _restrict_files(rules: Iterable[tuple[Path, int]]) -> None:
    version = _landlock_version()
    handled = (1 << (15 if version >= 3 else 14)) - 1
    scopes = 0b11 if version >= 6 else 0  # Abstract sockets and signals.
    attributes = struct.pack("QQQ", handled, 0, scopes)
    size = ctypes.c_size_t(len(attributes))
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, attributes, size, 0))
    for path, rights in rules:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            descriptor = os.open(path, os.O_PATH)
            allowed = rights & (handled if path.is_dir() else handled & _FILE_RIGHTS)
            rule = struct.pack("=Qi", allowed, descriptor)
            _checked(_libc.syscall(_ADD_RULE, ruleset, 1, rule, 0))
            os.close(descriptor)
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _restrict_calls() -> None:
    architecture, numbers = _ARCHITECTURES[platform.machine()]
    call = dict(zip(_CALLS, numbers, strict=True))
    load, mask, equals, at_least, give = 0x20, 0x54, 0x15, 0x35, 0x06
    number_at, architecture_at, first_argument_at, second_argument_at = 0, 4, 16, 24
    endings = {"deny": 0x50000 | errno.EPERM, "allow": 0x7FFF0000, "skip": 0x50000}
    # (operation, operand, where to go if true, and if false); "" is the next line.
    steps = [
        (load, architecture_at, "", ""),
        (equals, architecture, "", "deny"),
        (load, number_at, "", ""),
        (at_least, 0x40000000, "deny", ""),  # The x32 numbering of the same calls.
        *((equals, call[name], "deny", "") for name in ("connect", "keyctl", "io_uring_setup")),
        # Nothing leaves the process group, so one signal ends it all.
        *((equals, call[name], "skip", "") for name in ("setsid", "setpgid")),
        (equals, call["socketpair"], "socket", ""),
        (equals, call["socket"], "", "allow"),
    ]
    labels = {"socket": len(steps)}
    # CUDA and asyncio need local sockets. Datagram ones could send without `connect`.
    steps += [
        (load, first_argument_at, "", ""),
        (equals, socket.AF_UNIX, "", "deny"),
        (load, second_argument_at, "", ""),
        (mask, 0xF, "", ""),
        (equals, socket.SOCK_STREAM, "allow", ""),
        (equals, socket.SOCK_SEQPACKET, "allow", "deny"),
    ]
    for name, action in endings.items():
        labels[name] = len(steps)
        steps.append((give, action, "", ""))
    code = b"".join(
        struct.pack("HBBI", op, *(labels[to] - line - 1 if to else 0 for to in jumps), operand)
        for line, (op, operand, *jumps) in enumerate(steps)
    )
    buffer = ctypes.create_string_buffer(code)
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(buffer)))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_FILTER, ctypes.addressof(program))


def _prctl(option: int, first: int, second: int = 0, check: bool = True) -> None:
    status = _libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0)))
    if check:
        _checked(status)


def _checked(status: int) -> int:
    if status < 0:
        raise RuntimeError(f"The sandbox could not be set up: {os.strerror(ctypes.get_errno())}")
    return status
