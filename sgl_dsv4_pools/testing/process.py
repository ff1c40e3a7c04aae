"""A child process that logs to a file and leaves nothing behind."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

_GRACE_S = 30
_Self = TypeVar("_Self", bound="Process")


class RunFailed(RuntimeError):
    """A server or connector process did not do its part."""


class Child(Protocol):
    """What we use of `subprocess.Popen`."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


def start_child(
    command: Sequence[str], environment: Mapping[str, str], log_fd: int, pass_fds: Sequence[int]
) -> Child:
    """Start `command` as the leader of a new session."""
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log_fd,
        stderr=subprocess.STDOUT,
        pass_fds=pass_fds,
        start_new_session=True,
    )


class Process:
    start_child = staticmethod(start_child)  # the test suite forks its children instead

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log_folder: Path,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.log_path = log_folder / f"{name}.log"
        with self.log_path.open("wb") as log:
            self._child = self.start_child(command, environment, log.fileno(), pass_fds)
        self.pid = self._child.pid
        # Should we be killed outright, this pipe closes, and the shell stops the group for us.
        self._reaper = subprocess.Popen(
            ["sh", "-c", f"read line; kill -s KILL -- -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._child.poll() is None

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def failure(self, what: str) -> RunFailed:
        log = self.log
        errors = re.findall(r"^(?:[\w.]+(?:Error|Exception)|dsv4-pools|.*: error): .*", log, re.M)
        cause = (errors or log.strip().splitlines() or ["it logged nothing"])[-1]
        return RunFailed(f"{self.name} {what}: {cause[:600]}")

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def stop_gently(self) -> float:
        """As Kubernetes stops a pod. Returns the seconds until it had ended, or was killed."""
        began = time.monotonic()
        os.kill(self.pid, signal.SIGTERM)
        while self.is_running and time.monotonic() < began + _GRACE_S:
            time.sleep(0.05)
        seconds = time.monotonic() - began
        self.stop()
        return seconds

    def stop(self) -> None:
        """Kill the whole process group, and wait until it is gone."""
        self.send_signal(signal.SIGKILL)
        self._reaper.kill()
        self._reaper.wait()
        self._child.wait()
        deadline = time.monotonic() + 10
        while group_members(self.pid) and time.monotonic() < deadline:
            time.sleep(0.02)


def group_members(group: int) -> list[int]:
    """The live processes of a process group."""
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, member_of = stat.read_text().rpartition(")")[2].split()[:3]
            if int(member_of) == group and state != "Z":
                members.append(int(stat.parent.name))
    return members
