"""The chart of a benchmark's figures: python -m tools.benchmarks.chart figures.json chart.svg"""

import json
import math
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, THEIRS = "#1f6feb", "#9aa4af"


def draw(figures):
    """One panel a workload, with a bar for each engine's speed."""
    columns = min(len(figures), 2)
    rows = math.ceil(len(figures) / columns)
    figure = Figure(figsize=(4.6 * columns, 1.55 * rows + 0.3), layout="constrained")
    for index, (name, engines) in enumerate(figures.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        colours = [OURS if engine.startswith("graphc") else THEIRS for engine in engines]
        bars = axes.barh(list(engines), [report["speed"] for report in engines.values()], color=colours)
        axes.bar_label(
            bars, [f"{r['speed']:.2f}x, {r['growth_bytes'] / 2**20:.0f} MiB" for r in engines.values()], padding=3
        )
        axes.set(xticks=[], xlim=(0, 1.5 * max(r["speed"] for each in figures.values() for r in each.values())))
        axes.set_title(name, loc="left", fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("speed as a multiple of the fastest peer's, and growth of the process's memory", fontsize=9)
    return figure


def draw_budgets(engines):
    """Time against memory, for one workload under several budgets."""
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="growth of the process's memory, MiB", ylabel="seconds a step")
    points = {name: (report["growth_bytes"] / 2**20, report["seconds"]) for name, report in engines.items()}
    axes.plot(*zip(*sorted(at for name, at in points.items() if "graphc" in name), strict=True), color=OURS)
    for index, (name, at) in enumerate(points.items()):
        axes.plot(*at, "o", color=OURS if "graphc" in name else THEIRS)
        if name == "graphc":
            axes.annotate("graphc, no budget", at, (7, -3), textcoords="offset points")
        else:
            offset = (0, -14 if index % 2 else 7)
            axes.annotate(name.removeprefix("graphc@"), at, offset, textcoords="offset points", ha="center")
    axes.set(xlim=(0, 1.15 * max(x for x, _ in points.values())), ylim=(0, 1.2 * max(y for _, y in points.values())))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def save(figures, path):
    """A run of the budget workload alone is drawn as time against memory."""
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "graphc"}):
        name, *others = figures
        figure = draw_budgets(figures[name]) if "budget" in name and not others else draw(figures)
        figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)


if __name__ == "__main__":
    save(json.loads(Path(sys.argv[1]).read_text())["figures"], sys.argv[2])
