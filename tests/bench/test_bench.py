"""The benchmarks' own logic. Nothing here asserts a time."""

import functools
import gzip
import json
import math
import struct
import sys
from types import SimpleNamespace

import pytest
import torch

import bnkernels
import changing_shapes
import convergence
import fashion_mnist
import huge_pages
import kernels
import model
import timing
import training
from cases import Kind, suite_on_gpu
from faulty import FaultyBatchNorm2d
from oracle import error


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setattr("common._keep_freed_memory", lambda: None)  # it would last for all tests

    def run(script, *arguments):
        monkeypatch.setattr(
            sys, "argv", [script.__name__, *map(str, arguments), "--out", str(tmp_path)]
        )
        return script.main()

    return run


@pytest.fixture
def folder(tmp_path):
    for split in ("train", "t10k"):
        images = torch.randint(256, (64, 28, 28), dtype=torch.uint8).numpy().tobytes()
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, 64, 28, 28) + images
        )
        labels = struct.pack(">2I", 0x801, 64) + bytes(i % 10 for i in range(64))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return tmp_path


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "train-images.idx3-ubyte"])
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_idx_files_load_whatever_their_name_says(folder, name, encode):
    want, path = fashion_mnist.load(folder, "train"), folder / "train-images-idx3-ubyte"
    (folder / name).write_bytes(encode(path.read_bytes()))
    path.unlink()
    assert all(map(torch.equal, fashion_mnist.load(folder, "train"), want))


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"])
@pytest.mark.parametrize("keep", [None, 0, 6, -9])
def test_a_missing_or_truncated_file_says_what_to_do(folder, name, keep):
    path = folder / name
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(fashion_mnist.DataError, match=f"{name}.*--data DIR"):
        fashion_mnist.load(folder, "train")


@pytest.mark.parametrize(("side", "wrong"), [(1, True), (3, True), (7, True), (4, False)])
def test_the_control_is_wrong_only_where_four_does_not_divide_the_plane(side, wrong):
    x, grad = torch.randn(2, 8, 3, side, side) + 1
    x.requires_grad_()
    got, want = (
        torch.autograd.grad(cls(3)(x), x, grad)[0]
        for cls in (FaultyBatchNorm2d, torch.nn.BatchNorm2d)
    )
    assert error(got, want) > 1e-2 if wrong else error(got, want) < 1e-5


@pytest.mark.parametrize(
    ("ours", "first_loss", "control", "passed"),
    [(89.1, 2.0, 80, True), (88, 2.0, 80, False), (89.1, 2.1, 80, False), (89.1, 2.0, 89, False)],
)
def test_the_verdict(ours, first_loss, control, passed):
    arms = [("stock", 89, 2.0), ("auto", ours, first_loss), ("control", control, 2.5)]
    runs = [
        {"arm": arm, "batch": 8, "accuracy": [accuracy + noise], "first_losses": [loss]}
        for arm, accuracy, loss in arms
        for noise in (-0.1, 0, 0.1)
    ]
    summary = convergence.judge(runs)
    assert (summary["passed"], summary["margin"]) == (passed, 0.3)


@pytest.mark.parametrize(("ghost", "passed"), [(85.1, True), (89, False)])
def test_the_ghost_arm_is_held_to_the_loop(ghost, passed):
    arms = {"stock": 89, "control": 80, "ghost_loop": 85, "ghost": ghost}
    runs = [
        {"arm": arm, "batch": 8, "accuracy": [accuracy + noise], "first_losses": [1]}
        for arm, accuracy in arms.items()
        for noise in (-0.1, 0, 0.1)
    ]
    assert convergence.judge(runs)["passed"] == passed


def _convergence(run, folder):
    status = run(convergence, "--data", folder, "--batch-sizes", 16, "--epochs", 1, "--seeds", 2)
    summary = json.loads((folder / "convergence.json").read_text())["summary"]
    assert (folder / "convergence.png").stat().st_size
    return status, {verdict["arm"]: verdict for verdict in summary["arms"]}


def test_convergence_fails_if_one_of_our_arms_is_faulty(cpu, run, folder, monkeypatch):
    monkeypatch.setitem(training.ARMS, "auto", training.ARMS["control"])
    status, arms = _convergence(run, folder)
    assert status == 1 and arms["auto"]["flagged"]
    drifted = {arm for arm, row in arms.items() if row["first_steps"] > convergence.FIRST_STEPS}
    assert drifted == {"auto", "control"}


@pytest.mark.parametrize(("control", "wanted"), [(50, 0), (90, 1)])
def test_convergence_passes_only_if_the_control_is_flagged(
    run, folder, monkeypatch, control, wanted
):
    def train(arm, seed, batch, *_):
        accuracy = [(control if arm == "control" else 90) + seed / 10]
        return {"accuracy": accuracy, "loss": [1], "first_losses": [1]}

    monkeypatch.setattr(convergence, "train", train)
    assert _convergence(run, folder)[0] == wanted


@pytest.mark.parametrize(
    ("ours", "control", "passed"),
    [
        ([2, 2, 2, 2.1], [2, 2, 2.1, 2], True),
        ([2, 2, 2, 2.1], [2, 2, 2, 3], True),
        ([2, 2, 2.01, 2], [2, 3, 3, 3], False),
        ([2, 2, 2, 2.5], [2, 3, 3, 3], False),
        ([2, math.nan, 2, 2], [2, 3, 3, 3], False),
        ([2, 2, 2, 2], [2, 2, 2, 2], False),
    ],
)
def test_the_verdict_on_losses(ours, control, passed):
    arms = {"stock": [2] * 4, "auto": ours, "control": control}
    runs = [{"arm": arm, "batch": 8, "first_losses": losses} for arm, losses in arms.items()]
    assert convergence.judge_losses(runs)["passed"] == passed


@pytest.mark.parametrize("faulty", [False, True])
def test_a_few_steps_of_one_seed_find_a_faulty_arm(cpu, run, folder, monkeypatch, faulty):
    monkeypatch.setitem(training.ARMS, "auto", training.ARMS["control" if faulty else "auto"])
    status = run(convergence, "--data", folder, "--batch-sizes", 16, "--steps", 5, "--seeds", 1)
    results = json.loads((folder / "convergence-steps.json").read_text())
    flagged = [verdict["arm"] for verdict in results["summary"]["arms"] if verdict["flagged"]]
    assert (status, flagged) == (faulty, ["auto"] * faulty + ["control"])
    assert {len(row["first_losses"]) for row in results["rows"]} == {5}


@pytest.mark.parametrize("steps", [2, 17])
def test_steps_that_cannot_be_judged_or_run_are_refused(run, folder, capsys, steps):
    with pytest.raises(SystemExit):
        run(convergence, "--data", folder, "--batch-sizes", 16, "--steps", steps)
    assert "from 3, which the control needs to show, to 16" in capsys.readouterr().err


@pytest.mark.slow
def test_kernels_writes_its_results(cpu, run, tmp_path):
    run(kernels, "32,16,32,32", "--dtypes", "float32", "--layouts", "nhwc", "--milliseconds", 1)
    rows = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    assert [row["job"] for row in rows] == [
        "forward",
        "backward",
        "both",
        "eval",
        "relu",
        "add_relu",
    ]
    assert (tmp_path / "speed-up.png").stat().st_size


@pytest.mark.slow
def test_kernels_leaves_its_rows_when_it_is_cut_short(cpu, run, tmp_path, monkeypatch):
    measure = kernels.measure
    monkeypatch.setattr(
        kernels, "measure", lambda *a: sys.exit("cut") if a[1] == "both" else measure(*a)
    )
    with pytest.raises(SystemExit, match="cut"):
        run(kernels, "32,16,32,32", "--dtypes", "float32", "--milliseconds", 1)
    results = json.loads((tmp_path / "kernels.json").read_text())
    assert results["summary"] is None and len(results["rows"]) == 2


def test_kernels_does_not_time_a_wrong_result(run, monkeypatch):
    monkeypatch.setattr(
        "bnkernels.batch_norm", lambda *a, **_: torch.nn.functional.batch_norm(*a) * 1.01
    )
    with pytest.raises(SystemExit, match="wrong results"):
        run(kernels, "32,16,32,32", "--dtypes", "float32", "--functions")


@pytest.mark.parametrize(
    ("kind", "layer", "jobs", "targets"),
    [
        ("instance", "InstanceNorm2d", ["leaky_relu"], 2),
        ("ghost", "BatchNorm2d", ["both"], 1),
        ("masked", "BatchNorm2d", ["both"], 2),
        ("group", "GroupNorm", ["silu", "eval_silu", "both"], 3),
    ],
)
def test_kernels_times_each_kind_but_no_wrong_one(
    cpu, run, tmp_path, monkeypatch, kind, layer, jobs, targets
):
    arguments = "8,8,4,4", "--kind", kind, "--size", 2, "--dtypes", "float32", "--layouts", "nhwc"
    run(kernels, *arguments, "--milliseconds", 1, "--rounds", 2)
    results = json.loads((tmp_path / "kernels.json").read_text())
    assert [row["job"] for row in results["rows"]] == jobs
    assert len(results["summary"]["targets"]) == targets
    monkeypatch.setattr(bnkernels, layer, functools.partial(getattr(bnkernels, layer), eps=1.0))
    with pytest.raises(SystemExit, match="wrong results"):
        run(kernels, *arguments)


def test_a_hopeless_variant_is_not_raced(monkeypatch):
    monkeypatch.setattr(kernels, "seconds_of", lambda action, _: action())
    seconds = {"stock": 99, "auto": 1, "channel_parallel": 6, "spatial_reduction": 4}
    steps = {name: lambda _, time=time: time for name, time in seconds.items()}
    assert [*kernels._without_hopeless(steps, None)] == ["stock", "auto", "spatial_reduction"]


def test_a_gpus_suite_and_targets_are_the_h200s_cases():
    gpu = {"device": torch.device("cuda"), "kind": Kind("group"), "layouts": ["nhwc"]}
    options = SimpleNamespace(shapes=[], dtypes=["bfloat16"], jobs=None, **gpu)
    work, suite = kernels._work(options), suite_on_gpu(options.kind)
    assert len(work) == 37 and all(jobs == ["silu"] for jobs in work.values())
    for share in (0.89, 0.91):
        labels = ("shape", "dtype", "layout", "job")
        rows = [dict(zip(labels, key), speed_up=share * then) for key, then in suite.items()]
        assert {row["met"] for row in kernels.targets.of_layers(rows, options)} == {share > 0.9}


@pytest.mark.slow
def test_huge_pages_writes_its_results(cpu, run, tmp_path, request):
    request.addfinalizer(lambda: huge_pages.use_huge_pages(True))
    run(huge_pages, "1024,512")
    rows = json.loads((tmp_path / "huge-pages.json").read_text())["rows"]
    assert [row["us"].keys() for row in rows] == [{"stock", "small", "huge"}] * 2


@pytest.mark.slow
def test_model_writes_its_results(cpu, run, tmp_path):
    run(
        model,
        "--networks",
        "mobilenet",
        "--layouts",
        "nchw",
        "--batch",
        4,
        "--size",
        64,
        "--seconds",
        1,
        "--process-peak",
        "--fold",
    )
    row, inference, memory, host = json.loads((tmp_path / "model.json").read_text())["rows"]
    assert inference["batch"] == 1 and inference["quartiles"].keys() == {"ours", "fused", "folded"}
    assert row["ms"].keys() == row["peak_mb"].keys() == {"stock", "ours", "fused", "recomputed"}
    assert host["speed_up"].keys() == {"converted", "fused", "recomputed", "fused, in eval"}
    kept = memory["kept_mb"]
    assert kept["recomputed"] < 0.6 * kept["stock"] and kept["checkpoint"] < 0.6 * kept["stock"]
    assert all(kept[arm] < memory["peak_mb"][arm] < memory["process_mb"][arm] for arm in kept)
    assert (tmp_path / "memory.png").exists() and (tmp_path / "steps.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("network", ["unet3d", "vae", "ddpm"])
def test_model_trains_networks_that_are_no_classifiers(
    request, run, tmp_path, monkeypatch, network
):
    if network != "unet3d":
        pytest.importorskip("diffusers")
    request.getfixturevalue("cpu")  # only now, since it fails a test in which no kernel ran
    race = model.race
    monkeypatch.setattr(model, "race", lambda steps, device, _: race(steps, device, 0, 2))
    small = "--batch", 2, "--size", 32, "--layouts", "nhwc", "--no-optimizer"
    run(model, "--networks", network, "--jobs", "training", *small)
    (row,) = json.loads((tmp_path / "model.json").read_text())["rows"]
    assert row["kept_mb"]["recomputed"] < 0.9 * row["kept_mb"]["stock"]


@pytest.mark.slow
def test_model_does_not_time_a_wrong_inference_in_float16(run, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_autocast_dtype("cpu", torch.bfloat16))
    torch.set_autocast_dtype("cpu", torch.float16)

    def wrong(network):
        network[1].eps = 1
        return network

    monkeypatch.setitem(model.ARMS, "ours", wrong)
    with pytest.raises(SystemExit, match="outputs in eval"):
        run(model, "--networks", "mobilenet", "--jobs", "inference", "--size", 32, "--autocast")


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (kernels, ["--fast"]),
        (kernels, ["8,0,4"]),
        (kernels, ["1,8"]),
        (kernels, ["8,48,4", "--kind", "group"]),
        (kernels, ["8,48", "--kind", "instance"]),
        (kernels, ["99999,99999,99999"]),
        (kernels, ["--device", "cuda:99"]),
        (model, ["--batch", "0"]),
        (model, ["--networks", "no_such_net"]),
        (convergence, ["--data", "nowhere"]),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(run, capsys, script, arguments):
    with pytest.raises(SystemExit) as stopped:
        run(script, *arguments)
    assert stopped.value.code == 2 and capsys.readouterr().err.count("\n") == 1


def test_changing_shapes_writes_its_results(cpu, run, tmp_path):
    run(changing_shapes, "--rounds", 2, "--calls", 3)
    rows = json.loads((tmp_path / "changing-shapes.json").read_text())["rows"]
    assert [row["job"] for row in rows] == ["plain", "masked", "unrolled"]


def test_no_step_is_timed_while_the_heap_still_grows(monkeypatch):
    calls = []
    usage = lambda _: SimpleNamespace(ru_minflt=min(len(calls), 6))  # noqa: E731
    monkeypatch.setattr(timing.resource, "getrusage", usage)
    timing.settle_heap([calls.append])
    assert len(calls) == 6 + 3
