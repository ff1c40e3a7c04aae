"""Draws `dsv4-pools bench transfer --json` output. Needs matplotlib.

usage: python scripts/plot_transfer.py RESULT.json docs/transfer.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

CASES = ("aged", "busy", "busy-long", "scattered", "contiguous", "one-page")


def main(result_path: str, plot_path: str) -> None:
    report = json.loads(Path(result_path).read_text())
    cases = {case["name"]: case for case in report["cases"]}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"Handoff to a stock decode, on one {report['device']} (lower is better)")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, backend in zip(panels, ("nixl", "mooncake"), strict=True):
        for key, label, shift, colour in (
            ("baseline", "stock", -0.2, "#9aa0a6"),
            ("ours", "sgl-dsv4-pools", 0.2, "#1a73e8"),
        ):
            times = [cases[f"{backend}/{name}"][key] or 0 for name in CASES]
            rows = [row + shift for row in range(len(CASES))]
            axes.bar_label(axes.barh(rows, times, 0.4, color=colour, label=label), fmt=" %.1f")
        axes.set(title=backend, xlabel="ms", yticks=range(len(CASES)), yticklabels=CASES)
        axes.margins(x=0.15)
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower right")
    figure.savefig(plot_path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
