"""Building and calling `relay.cpp`.

A transfer thread shares its process with the scheduler, and waits for the GIL after every call
that gave it up. So Python describes all of a chunk's steps, and one call runs them.
"""

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from array import array
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

logger = logging.getLogger(__name__)

Outcome = IntEnum("Outcome", "DONE PENDING FAILED", start=0)
Stage = IntEnum("Stage", "WAITING PACKING PACKED POSTED ENDED", start=0)


class Step(NamedTuple):
    stage: int = Stage.WAITING
    code: int = 0
    after: int = -1
    copier: int = 0
    first_row: int = 0
    rows: int = 0
    out: int = 0
    event: int = 0
    writes: int = 0
    num_writes: int = 0
    batch: int = 0
    source_list: int = 0
    target_list: int = 0


STEP = np.dtype([(name, np.int64) for name in Step._fields])
Steps = npt.NDArray[np.void]
_Callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@cache
def library() -> Any:
    """None where it cannot be built."""
    with tempfile.TemporaryDirectory(prefix="dsv4-pools-") as folder:
        built, source = f"{folder}/relay.so", str(Path(__file__).with_suffix(".cpp"))
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        try:
            command = [*compiler, "-std=c++17", "-O1", "-shared", "-fPIC", source, "-o", built]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
            loaded = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError) as error:
            logger.warning(
                "dsv4-pools: cannot build the handoff's loop (%s), so SGLang's own path sends "
                "the pages. Install a C++ compiler, or name one in CXX.",
                getattr(error, "stderr", error),
            )
            return None
    loaded.run.restype, loaded.run.argtypes = ctypes.c_int64, (ctypes.c_void_p, ctypes.c_double)
    keeping_the_gil = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 6)
    loaded.__dict__ |= {name: keeping_the_gil((name, loaded)) for name in ("lay_out", "one_side")}
    return loaded


class Words:
    """A structure of 64-bit words. It keeps alive what they point to."""

    def __init__(self, *fields: Any) -> None:
        self._fields = fields
        self.words = (ctypes.c_int64 * len(fields))(*map(_word, fields))
        self.address = ctypes.addressof(self.words)


class Actor(NamedTuple):
    """What starts a step's pack or its writes, and what looks whether that has ended."""

    start: Any
    poll: Any
    context: Words | int = 0


def in_python(act: Callable[[Any], Outcome]) -> Any:
    """For a transport that the loop cannot call itself. `act` gets the step, and may change it."""

    def call(_: int, address: int) -> int:
        memory = memoryview((ctypes.c_char * STEP.itemsize).from_address(address))
        step = np.frombuffer(memory, STEP)[0]
        try:
            return act(step)
        except Exception:  # ctypes would report it, and return a number that means nothing
            logger.exception("dsv4-pools: a write raised")
            return Outcome.FAILED

    return _Callback(call)


NO_ACTOR = Actor(0, 0)


def table_of(steps: Iterable[Step]) -> Steps:
    return np.frombuffer(array("q", chain.from_iterable(steps)), STEP)


def run(
    steps: Steps,
    pack: Actor,
    wire: Actor,
    seconds: float,
    one_at_a_time: bool = False,
    may_nap: bool = True,
) -> int | None:
    """The step that failed, `len(steps)` once all have ended, or None after `seconds`."""
    job = Words(*pack, *wire, steps, len(steps), one_at_a_time, may_nap)
    stopped_at = library().run(job.words, seconds)
    return None if stopped_at < 0 else stopped_at


def why_failed(step: Any) -> str:
    what = {Stage.PACKED: "posting a write", Stage.POSTED: "a write"}.get(step["stage"], "a pack")
    return f"{what} failed with code {step['code']}"


def _word(field: Any) -> int:
    if isinstance(field, int):
        return field
    if isinstance(field, np.ndarray):
        return field.ctypes.data
    if isinstance(field, Words):
        return field.address
    if isinstance(field, array):
        return field.buffer_info()[0]
    return ctypes.c_int64.from_buffer(field).value  # a C function, string or pointer
