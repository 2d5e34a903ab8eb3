"""The plots of the kernel and model benchmarks.

`python bench/plots.py bench/results/h200/models.csv "NVIDIA H200"` draws the README's again."""

import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np

from common import pyplot

Row = dict[str, Any]


def speed_ups(rows: list[Row], title: str, path: Path) -> None:
    run = list(dict.fromkeys(row["job"] for row in rows))
    jobs = [job for job in run if job in ("both", "eval")] or run[:2]
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    figure, axes = pyplot().subplots(
        1,
        len(jobs),
        figsize=(11, 2 + 0.2 * len(shapes)),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for axis, job in zip(axes[0], jobs):
        for dtype, layout in sorted({(row["dtype"], row["layout"]) for row in rows}):
            own = [r for r in rows if (r["job"], r["dtype"], r["layout"]) == (job, dtype, layout)]
            axis.scatter(
                [row["speed_up"] for row in own],
                [shapes.index(row["shape"]) for row in own],
                marker="o" if layout == "nchw" else "x",
                label=f"{dtype} {layout}",
                s=22,
            )
        axis.axvline(1, color="black", linewidth=1)
        axis.set_xscale("log", base=2)
        axis.xaxis.set_major_formatter("{x:g}×")
        axis.set(title=job, xlabel="speed-up over stock PyTorch")
        axis.grid(alpha=0.3)
    axes[0, 0].set_yticks(
        range(len(shapes)), ["×".join(map(str, shape)) for shape in shapes], fontsize=8
    )
    axes[0, 0].invert_yaxis()
    axes[0, -1].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def variant_map(cells: list[Row], title: str, path: Path) -> None:
    """Colour is the measured winner, and the line is where the dispatcher changes its choice."""
    planes, values = (sorted({cell[key] for cell in cells}) for key in ("plane", "values"))
    ratio = np.full((len(planes), len(values)), np.nan)
    chosen = {}
    for cell in cells:
        at = planes.index(cell["plane"]), values.index(cell["values"])
        ratio[at] = np.log2(cell["us"]["channel_parallel"] / cell["us"]["spatial_reduction"])
        chosen[at] = cell["variant"]
    figure, axis = pyplot().subplots(figsize=(8, 5), layout="constrained")
    image = axis.imshow(ratio, origin="lower", cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    for (i, j), variant in chosen.items():
        axis.text(j, i, "CP" if variant == "channel_parallel" else "SR", ha="center", va="center")
        if chosen.get((i, j + 1), variant) != variant:
            axis.plot([j + 0.5] * 2, [i - 0.5, i + 0.5], color="black", linewidth=3)
        if chosen.get((i + 1, j), variant) != variant:
            axis.plot([j - 0.5, j + 0.5], [i + 0.5] * 2, color="black", linewidth=3)
    axis.set_xticks(range(len(values)), values)
    axis.set_yticks(range(len(planes)), planes)
    axis.set(
        xlabel="N·H·W", ylabel="H·W", title=f"{title}\nletters and line: the dispatcher's choice"
    )
    bar = figure.colorbar(image, ticks=[-1, 0, 1])
    bar.set_ticklabels(["channel-parallel\n2× as fast", "level", "spatial reduction\n2× as fast"])
    figure.savefig(path, dpi=90)


def memory_and_time(rows: list[Row], title: str, path: Path) -> None:
    """Stock is at (1, 1), and down and to the left is better."""
    layouts = list(dict.fromkeys(row["layout"] for row in rows))
    figure, axes = pyplot().subplots(
        1,
        len(layouts),
        figsize=(4 + 4 * len(layouts), 5),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    markers = {"fused": "s", "recomputed": "o", "checkpoint": "x"}
    markers |= {
        "stock, compiled": "^",
        "stock, compiled to a budget": "v",
        "recomputed, compiled": "D",
    }
    markers = {arm: marker for arm, marker in markers.items() if arm in rows[0]["kept_mb"]}
    for axis, layout in zip(axes[0], layouts):
        for i, row in enumerate(row for row in rows if row["layout"] == layout):
            axis.plot([], [], color=f"C{i}", linewidth=6, label=row["network"])
            for arm, marker in markers.items():
                time, kept = 1 / row["speed_up"][arm], row["kept_mb"][arm] / row["kept_mb"]["stock"]
                axis.plot(
                    [1 / q for q in row["quartiles"][arm]], [kept] * 2, color=f"C{i}", alpha=0.4
                )
                axis.scatter(time, kept, marker=marker, color=f"C{i}")
        axis.scatter(1, 1, marker="*", s=160, color="black", label="stock", zorder=3)
        for arm, marker in markers.items():
            axis.scatter([], [], marker=marker, color="black", label=arm)
        axis.axvline(1, color="black", linewidth=0.5)
        axis.set(title=layout, xlabel="time of a training step, over stock's (with quartiles)")
        axis.grid(alpha=0.3)
    axes[0, 0].set(ylabel="memory kept for the backward, over stock's", ylim=(0, None))
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def records_of(rows: list[Row], dtype: str) -> list[Row]:
    """The training job's rows, with one record for each contender, as in models.csv."""
    return [
        {key: row[key] for key in ("network", "layout", "batch")}
        | {"dtype": dtype, "arm": arm, "step_ms": ms, "peak_mb": row["peak_mb"][arm]}
        | {"kernel_ms": row["kernel_ms" if "kernel_ms" in row else "ms"][arm]}
        for row in rows
        for arm, ms in row["ms"].items()
    ]


def steps(records: list[Row], title: str, path: Path) -> None:
    """Each network in its first type and batch. Stock has its faster layout, and ours the
    channels-last one."""
    arms = {"stock": "0.6", "stock, compiled": "0.3", "fused": "C0", "fused, compiled": "C9"}
    arms["recomputed"] = "C2"
    models = {r["network"]: (r["dtype"], r["batch"]) for r in records[::-1]}
    names = list(dict.fromkeys(record["network"] for record in records))
    figure, axes = pyplot().subplots(2, figsize=(10, 5), sharex=True, layout="constrained")
    for place, name in enumerate(names):
        own = [
            r for r in records if (r["network"], r["dtype"], r["batch"]) == (name, *models[name])
        ]
        own.sort(
            key=lambda r: -float(r["step_ms"]) if "stock" in r["arm"] else r["layout"] == "nhwc"
        )
        best = {record["arm"]: record for record in own}
        for offset, arm in enumerate(arm for arm in arms if arm in best):
            at, style = place + 0.17 * (offset - 2), {"width": 0.16, "color": arms[arm]}
            axes[0].bar(at, float(best[arm]["step_ms"]), label=arm if not place else None, **style)
            axes[0].plot(at, float(best[arm]["kernel_ms"]), "_", color="orange", mew=2, ms=13)
            axes[1].bar(at, float(best[arm]["peak_mb"]) / 1024, **style)
    axes[0].plot([], "_", color="orange", mew=2, ms=13, label="its kernels alone")
    axes[0].set(ylabel="training step, ms", title=f"{title}: lower is better")
    axes[1].set(ylabel="peak memory, GB")
    axes[1].set_xticks(range(len(names)), ["{}\n{}, batch {}".format(n, *models[n]) for n in names])
    axes[1].tick_params("x", labelsize=8)
    figure.legend(loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    table = Path(sys.argv[1])
    steps(
        [*csv.DictReader(table.read_text().splitlines())], sys.argv[2], table.with_name("steps.png")
    )
