"""Puts `compare`'s findings into words and tables."""

from typing import Any

from .._dispatch.plan import size_in_words
from .._fallback.notices import by_reason
from .advice import STOCK
from .contenders import JOBS, TRAINING
from .report import Code, Part

_FATES = {"fused": "Fused with", "unfused": "Left unfused:", "pytorch": "Served by PyTorch:"}
MEMORY = {"kept_bytes": "Memory kept", "peak_bytes": "Peak"}


def _milliseconds(row: dict[str, Any]) -> str:
    digits = 0 if row["ms"] >= 100 else 1 if row["ms"] >= 10 else 2
    return f"{row['ms']:.{digits}f} ± {row['spread_ms']:.{digits}f}"


def _against_stock(row: dict[str, Any]) -> str:
    if "verdict" not in row:
        return ""
    figure = f"{row['speed_up']:.2f}× ± {row['speed_up_spread']:.2f}"
    return f"{row['verdict']} ({figure})"


def _memory(rows: dict[str, Any], name: str, key: str) -> str:
    kept, stocks = rows[name][key], rows[STOCK][key]
    if kept and stocks and name != STOCK:
        return f"{kept / stocks:.0%}"
    return "" if kept is None else size_in_words(kept)


def _table(rows: dict[str, Any], job: str) -> list[Part]:
    kinds = ("outputs", "gradients") if job == TRAINING else ("outputs",)
    heading = ["Training step" if job == TRAINING else "Inference", "ms", "Speed against stock"]
    table = [[*heading, *[*MEMORY.values()] * (job == TRAINING), *map(str.title, kinds)]]
    failures: list[Part] = []
    for name, row in ((name, row[job]) for name, row in rows.items() if job in row):
        if "failed" in row:
            failures.append(f"In {job}, {name} could not run: {row['failed']}")
            continue
        gaps = (row.get("difference", {}).get(kind) for kind in kinds)
        cells = [name, _milliseconds(row), _against_stock(row)]
        cells += [_memory(rows, name, key) for key in MEMORY if job == TRAINING]
        table.append([*cells, *("" if gap is None else f"{gap:.0e}" for gap in gaps)])
    return [table, *failures] if len(table) > 1 else failures


def _layers(layers: dict[str, dict[str, str]]) -> list[Part]:
    counts = [len(layers[fate]) for fate in _FATES]
    summary = "Of {} layers, {} are fused, {} run unfused, and PyTorch serves {}."
    parts: list[Part] = [summary.format(sum(counts), *counts)]
    for fate, words in _FATES.items():
        parts += [f"{words} {why} ({names})." for why, names in by_reason(layers[fate]).items()]
    return parts


def parts_of(facts: dict[str, Any], notes: list[str]) -> list[Part]:
    parts = [part for job in JOBS for part in _table(facts["contenders"], job)]
    parts.append(
        "After each ± stands the spread: the width of the middle half of the rounds. Memory is a "
        "share of stock's. Outputs and gradients show their largest difference from stock's, over "
        "stock's largest value. A deep network amplifies rounding, most in its gradients; in "
        "float64 both should nearly vanish."
    )
    parts += notes
    if (share := facts["batch_norm_share"]) is not None:
        parts.append(
            f"The norms take {share:.0%} of stock's training step, so speeding them up can gain "
            f"at most {1 / (1 - share):.2f}×. Fusing also takes over the activations after it."
        )
    advice = facts["advice"]
    if facts["far_from_stock"] is not None:  # which is then said first, in place of any advice
        return [advice["text"], *parts, *_layers(facts["layers"])]
    code = [Code(advice["code"])] if advice["code"] else []
    return [*parts, *_layers(facts["layers"]), f"Advice: {advice['text']}", *code]
