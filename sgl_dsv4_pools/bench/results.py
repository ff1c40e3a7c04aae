"""What every benchmark reports."""

from typing import Literal, NamedTuple

Unit = Literal[
    "ms",
    "GB/s",
    "TFLOP/s",
    "KiB",
    "MiB",
    "GB",
    "x mean",
    "pages",
    "tokens",
    "tokens/GB",
    "%",
    "requests/s",
    "tokens/request",
]
LOWER_IS_BETTER = ("ms", "KiB", "MiB", "GB", "x mean", "tokens/request")


class Case(NamedTuple):
    name: str
    unit: Unit
    baseline: float | None  # None where the baseline failed
    ours: float
    verified: bool | None  # None where there is nothing to check
    difference: tuple[float, float] | None = None  # ours less the baseline, at 95%


class BenchReport(NamedTuple):
    device: str
    cases: list[Case]
