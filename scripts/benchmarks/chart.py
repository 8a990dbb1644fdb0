"""A bar chart of the workloads' speed-ups."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter


def write_chart(speedups: dict[str, float], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 1.2 + 0.3 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    ratios = list(speedups.values())
    # Bars grow from 1x, so that a slowdown points left.
    bars = axes.barh(
        list(speedups),
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios],
    )
    axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlim=(min(1, *ratios) / 3, max(1, *ratios) * 3),
        xlabel="Speed-up over the fastest hand-written JAX",
        title=title,
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
