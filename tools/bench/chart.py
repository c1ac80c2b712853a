"""Draws the steady speeds."""

from pathlib import Path


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    """`results` has each peer's time over polytrace's, for each workload's title."""
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "polytrace", "font.size": 9})
    figure, grid = pyplot.subplots(
        1, len(results), figsize=(2.1 * len(results), 2.6), sharey=True, squeeze=False
    )
    for axes, (title, ratios) in zip(grid[0], results.items(), strict=True):
        baseline = next(iter(ratios))
        speeds = {name: ratios[baseline] / ratio for name, ratio in ratios.items()}
        speeds["polytrace"] = ratios[baseline]
        colors = ["#9aa5b1"] * len(ratios) + ["#1f6feb"]
        bars = axes.barh(list(speeds), list(speeds.values()), color=colors)
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set_title(title.replace(", ", "\n", 1), fontsize=9)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.supxlabel(f"Speed in float32 on the CPU, with {baseline} as 1", fontsize=9)
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})
