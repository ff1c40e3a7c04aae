"""Launching a kernel without Triton's dispatch, which costs more than a short copy takes."""

from collections.abc import Callable

import triton


class DirectLaunch:
    """For kernels whose arguments are all unspecialised scalars, so that one build serves."""

    def __init__(self, kernel: triton.JITFunction, programs: int, **options: int) -> None:
        self._kernel, self._grid, self._options = kernel, (programs, 1, 1), options
        self._run: Callable[..., None] | None = None
        self._handles: tuple[object, ...] = ()

    def __call__(self, stream: int, *arguments: int) -> None:
        """The first call builds the kernel, and runs on the current stream."""
        if self._run is not None:
            self._run(*self._grid, stream, *self._handles, *arguments)
        elif built := self._kernel[self._grid](*arguments, **self._options):  # not if interpreted
            # No metadata or hooks for Triton's own profiler: they are Python, at every launch.
            self._handles = built.function, built.packed_metadata, None, None, None
            self._run = built.run
