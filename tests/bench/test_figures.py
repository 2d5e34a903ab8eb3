"""The GPU figures in the docs are those of the result files."""

import csv
import statistics
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGE, README = ROOT / "docs/benchmarks.md", ROOT / "README.md"
LAYERS = {
    "Batch norm, float16": ("batch", "float16", "both"),
    "Batch norm, bfloat16": ("batch", "bfloat16", "both"),
    "Batch norm, float32": ("batch", "float32", "both"),
    "With ReLU, float16": ("batch", "float16", "relu"),
    "With ReLU, bfloat16": ("batch", "bfloat16", "relu"),
    "Instance norm with leaky ReLU, bfloat16": ("instance", "bfloat16", "leaky_relu"),
    "Group norm with SiLU, bfloat16": ("group", "bfloat16", "silu"),
}
MODELS = {
    "ResNet-50, 256, float16": ("resnet50", "256", "float16"),
    "ResNet-50, 256, bfloat16": ("resnet50", "256", "bfloat16"),
    "ResNet-50, 32, float16": ("resnet50", "32", "float16"),
    "MobileNetV2, 256, float16": ("mobilenet_v2", "256", "float16"),
    "EfficientNet-B0, 256, bfloat16": ("efficientnet_b0", "256", "bfloat16"),
    "DenseNet-121, 256, bfloat16": ("densenet121", "256", "bfloat16"),
    "Stable Diffusion's VAE, 4, bfloat16": ("vae", "4", "bfloat16"),
    "A diffusion U-Net, 8, bfloat16": ("ddpm", "8", "bfloat16"),
    "A 3-D U-Net, 2, float16": ("unet3d", "2", "float16"),
}
ARMS = "stock", "stock, compiled", "fused", "fused, compiled", "recomputed"


def _rows(name):
    return [*csv.DictReader((ROOT / "bench/results" / name).read_text().splitlines())]


def _us(row, arm):
    return float(row[f"{arm}_forward_us"]) + float(row[f"{arm}_backward_us"])


def layer_line(name):
    rows = [
        r for r in _rows("h200/layers.csv") if (r["kind"], r["dtype"], r["job"]) == LAYERS[name]
    ]
    cells = []
    for peer, digits in (("stock", 1), ("floor", 2)):
        for layout in ("nchw", "nhwc"):
            own = (r for r in rows if r["layout"] == layout and r["family"] != "tokens")
            mean = statistics.geometric_mean(_us(r, peer) / _us(r, "ours") for r in own)
            cells.append(f"{mean:.{digits}f}")
    return f"| {name} | {' | '.join(cells)} |"


def model_lines(name):
    """Its line of times, and that of peak memory."""
    rows = [
        r
        for r in _rows("h200/models.csv")
        if (r["network"], r["batch"], r["dtype"]) == MODELS[name]
    ]
    rows = [row for row in rows if row["layout"] == "nhwc" or row["arm"] == "stock"]
    best = {row["arm"]: row for row in sorted(rows, key=lambda row: -float(row["step_ms"]))}

    def line(cell):
        return (
            f"| {name} |{''.join(f' {cell(best[arm])} |' if arm in best else ' |' for arm in ARMS)}"
        )

    return (
        line(lambda row: f"{float(row['step_ms']):.1f} ({float(row['kernel_ms']):.1f})"),
        line(lambda row: f"{int(row['peak_mb']) / 1024:.1f}"),
    )


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_on_the_h200(name):
    assert layer_line(name) in PAGE.read_text()


@pytest.mark.parametrize("name", MODELS)
def test_the_steps_on_the_h200(name):
    times, peaks = model_lines(name)
    assert times in PAGE.read_text() and peaks in PAGE.read_text()
    assert times in README.read_text() or f"| {name} |" not in README.read_text()
