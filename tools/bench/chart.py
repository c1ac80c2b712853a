"""Draws the steady speeds."""

from pathlib import Path

COLORS = {"float32": "#1f6feb", "bfloat16": "#2da44e", "int8": "#bf8700"}


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    """`results` has each peer's time over polytrace's, for each title, which ends in a type."""
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "polytrace", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(5, 0.6 + 0.26 * len(results)))
    best = {title: min(row.items(), key=lambda pair: pair[1]) for title, row in results.items()}
    colors = [COLORS[title.rpartition(" ")[2]] for title in best]
    bars = axes.barh(list(best), [ratio for _, ratio in best.values()], color=colors)
    axes.bar_label(bars, [f"{ratio:.2f}x {peer}" for peer, ratio in best.values()], padding=3)
    axes.axvline(1, color="#57606a", linewidth=0.8)
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.margins(x=0.3, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("polytrace's speed over the fastest peer's, on the CPU")
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})
