"""Launching a kernel without Triton's dispatch, which costs more than a short copy takes."""

from typing import Any


class DirectLaunch:
    """For kernels whose arguments are all unspecialised scalars, so that one build serves."""

    def __init__(self, kernel: Any, **options: int) -> None:
        self._kernel, self._options = kernel, options
        self._built: Any = None
        self._runner: tuple[int, Any] = (-1, None)

    def __call__(self, programs: int, *arguments: int, stream: int | None = None) -> None:
        """The first call builds the kernel, and runs on the current stream."""
        if self._built is None:
            self._built = self._kernel[(programs,)](*arguments, **self._options)
            return
        runner = self._runner
        if runner[0] != programs:
            runner = self._runner = (programs, self._built[(programs, 1, 1)])
        runner[1](*arguments, stream=stream)
