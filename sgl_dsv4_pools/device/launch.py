"""Launching a kernel without Triton's dispatch, which costs more than a short copy takes."""

import triton
from triton.compiler import CompiledKernel


class DirectLaunch:
    """For kernels whose arguments are all unspecialised scalars, so that one build serves."""

    def __init__(self, kernel: triton.JITFunction, **options: int) -> None:
        self._kernel, self._options = kernel, options
        self._built: CompiledKernel | None = None  # stays None under Triton's interpreter

    def __call__(self, programs: int, stream: int, *arguments: int) -> None:
        """The first call builds the kernel, and runs on the current stream."""
        if self._built is None:
            self._built = self._kernel[programs, 1, 1](*arguments, **self._options)
        else:
            self._built[programs, 1, 1](*arguments, stream=stream)
