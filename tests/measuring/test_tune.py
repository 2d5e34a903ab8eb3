"""`tune` and `load_plans`. A made-up clock decides which plan is faster."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import bnkernels
from backends import plans_changed, using
from bnkernels._dispatch import CARDS, Cpu, choose, problem_of
from bnkernels._dispatch.alternatives import MOST_ALTERNATIVES, alternatives, settings_of
from bnkernels._measuring import plan_files, racing, tune
from bnkernels._measuring.calls import Replay
from bnkernels._measuring.cases import Case
from bnkernels._measuring.trial import Trial
from bnkernels._runtime import native, tuned
from common import allocations
from oracle import LAYOUTS, PATTERN_SHAPES, assert_within, check, draw, expected
from problems import measured

pytestmark = pytest.mark.usefixtures("brief_and_untuned")
SAMPLE = Path(__file__).with_name("plans-format-1.json")
SHAPE = (16, 8, 6, 6)


def layer(**options):
    return nn.Sequential(nn.Conv2d(8, 8, 1), bnkernels.BatchNorm2d(8, **options))


@pytest.fixture
def splits_win(monkeypatch, main_backend):
    """By this clock the spatial reduction takes half the time."""

    def seconds_of(action, *_):
        action()
        return 1 if main_backend.calls[-1].splits > 1 else 2

    race = racing.race  # a graph's replay would not show the clock which plan ran
    monkeypatch.setattr(racing, "race", lambda *a, graphs, **k: race(*a, **k))
    monkeypatch.setattr(racing, "seconds_of", seconds_of)
    monkeypatch.setattr(tune, "HEATS", 2)
    monkeypatch.setattr(tune, "FINAL", 2)
    return main_backend


def splits_of(backend, model):
    backend.calls.clear()
    model(torch.randn(SHAPE, device=backend.device)).sum().backward()
    return [call.splits for call in backend.calls]


def test_it_keeps_the_faster_plan_and_says_so(splits_win, tmp_path):
    model, device = layer().to(splits_win.device), splits_win.device
    assert splits_of(splits_win, model) == [1, 1]
    report = bnkernels.tune(model, torch.randn(SHAPE, device=device), path=tmp_path / "plans.json")
    assert min(splits_of(splits_win, model)) > 1
    plan = bnkernels.explain(SHAPE, device=device)
    assert plan.variant == "spatial_reduction" and "tuned" in plan.reason
    assert "tuned" not in bnkernels.explain((17, *SHAPE[1:]), device=device).reason
    assert "splits=" in str(report) and "load_plans" in str(report)
    assert [row["speed_up"] for row in json.loads(json.dumps(report.to_dict()))["calls"]] == [2] * 3
    assert splits_of(splits_win, layer(variant="channel_parallel").to(device)) == [1, 1]

    plan_files.install(splits_win.native.identity(), {})
    assert splits_of(splits_win, model) == [1, 1]
    bnkernels.load_plans(tmp_path / "plans.json")
    assert min(splits_of(splits_win, model)) > 1


def test_a_stock_model_is_tuned_fused_and_not(splits_win):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU()).to(splits_win.device)
    bnkernels.tune(model, torch.randn(SHAPE, device=splits_win.device))
    for fuse in (False, True):
        assert min(splits_of(splits_win, bnkernels.convert(model, fuse=fuse))) > 1


def test_calls_with_a_mask_have_plans_of_their_own(splits_win, tmp_path):
    model, device = bnkernels.BatchNorm2d(8).to(splits_win.device), splits_win.device
    x, mask = torch.randn(SHAPE, device=device), torch.rand(16, 6, 6, device=device) < 0.7
    assert "with a mask" in str(bnkernels.tune(model, x, None, mask, path=tmp_path / "plans.json"))
    plan_files.install(splits_win.native.identity(), {})
    bnkernels.load_plans(tmp_path / "plans.json")
    assert min(splits_of(splits_win, lambda x: model(x, mask=mask))) > 1
    assert splits_of(splits_win, model) == [1, 1]


def test_explain_mentions_a_tuned_fused_call(splits_win):
    device = splits_win.device
    bnkernels.tune(layer(activation="relu").to(device), torch.randn(SHAPE, device=device))
    assert "fused ones, were tuned" in bnkernels.explain(SHAPE, device=device).reason


def test_a_faster_plan_with_a_wrong_result_is_dropped(splits_win):
    def error_of(*_):
        return float(splits_win.calls[-1].splits > 1)

    with mock.patch.object(Case, "error_of", error_of):
        report = bnkernels.tune(
            layer().to(splits_win.device), torch.randn(SHAPE).to(splits_win.device)
        )
    assert "missed the error bounds" in str(report) and not any(tuned.plans.values())


def test_a_lead_within_the_noise_is_not_kept(cpu, monkeypatch):
    def race(actions, *_, **__):
        return {index: [0.5, 0.9, 1.4] * 3 if index else [1] * 9 for index in actions}

    monkeypatch.setattr(racing, "race", race)
    rows = bnkernels.tune(layer(), torch.randn(SHAPE)).to_dict()["calls"]
    assert all(row["speed_up"] > 1.1 and not row["plan"] for row in rows)


@pytest.mark.slow
def test_it_mends_a_bad_dispatcher_and_a_new_process_gets_the_plans(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(
        racing, "seconds_of", lambda action, *_: (action(), cpu.calls[-1].splits)[1]
    )
    with plans_changed(lambda *_: {"splits": 1000}):
        rows = bnkernels.tune(layer(), torch.randn(SHAPE), path=tmp_path / "p").to_dict()["calls"]
        assert max(splits_of(cpu, layer())) < 1000
    assert len(rows) == 3 and all(row["plan"] for row in rows)
    code = f"""
import bnkernels, torch
torch.set_num_threads({torch.get_num_threads()})
assert "tuned" not in bnkernels.explain({SHAPE}).reason
bnkernels.load_plans("p")
plan = bnkernels.explain({SHAPE})
assert "tuned" in plan.reason and vars(plan).items() >= {rows[1]["plan"]}.items()
"""
    subprocess.run([sys.executable, "-W", "error:bnkernels", "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", PATTERN_SHAPES[:4], ids=str)
def test_plans_may_change_between_a_forward_and_its_backward(main_backend, shape, layout):
    own, data = main_backend.native, draw(shape, layout=layout, device=main_backend.device)
    problem = problem_of(shape, 4, layout == "nhwc")._replace(piecewise_linear=True)
    problems, x = [problem._replace(backward=False), problem], data.x.requires_grad_()

    def options_for(problem):
        for settings in alternatives(problem, own.describe(), {}):
            try:
                plan_files.check_plan(own, problem, plan := tuned.Tuned(settings, 2))
            except RuntimeError:
                continue
            yield {problem: plan}

    first, second = (list(options_for(problem)) for problem in problems)
    assert len(first) > 1 and len(second) > 1
    for forward, backward in zip(first, second[::-1]):
        plan_files.install(own.identity(), forward)
        y = bnkernels.batch_norm(x, None, None, data.weight, data.bias, True, activation="relu")
        plan_files.install(own.identity(), backward)
        (got,) = torch.autograd.grad(y, x, data.grad)
        assert_within(got, expected(data, passed=y.detach() > 0)["grad_input"])


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
def test_it_tunes_the_very_problems_that_the_launcher_asks_about(cpu, activation):
    asked, x = set(), torch.randn(SHAPE)
    for model in (layer(activation=activation), bnkernels.freeze(layer(activation=activation))):
        asked.clear()
        with plans_changed(lambda problem, *_: asked.add(problem) or {}):
            model(x).sum().backward()
            directions = tune._directions_of(Trial(model, (x,), None))[0]
        tuned = {
            Replay(cpu.native, d, Case(d.signature, x.device), 1).problem() for d in directions
        }
        assert tuned <= asked and {p for p in asked if p.backward} <= tuned


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(32, 16, 64, 64), (1, 3, 1024, 700)], ids=str)
def test_it_needs_little_memory_beyond_a_training_steps(cpu, monkeypatch, shape, dtype):
    monkeypatch.setattr(tune, "HEATS", 2), monkeypatch.setattr(tune, "FINAL", 2)
    model = bnkernels.BatchNorm2d(shape[1], activation="relu")
    x = torch.randn(shape, dtype=dtype, requires_grad=True)

    def step(model, x):
        return model(x, x).sum()

    def peak(action):
        return max(itertools.accumulate(allocations(action)))

    training = peak(lambda: step(model, x).backward())
    assert peak(lambda: bnkernels.tune(model, x, step=step)) <= training + 4 * x.nbytes


@pytest.mark.parametrize("device", [Cpu(1, "avx2"), Cpu(48, "avx512"), *CARDS.values()])
def test_the_alternatives_are_few(device):
    for shape in [
        *PATTERN_SHAPES,
        (256, 64, 56, 56),
        (256, 2048, 7, 7),
        (2, 1, 1, 1),
        (9, 250, 1, 1),
    ]:
        for itemsize, last in ((2, True), (4, False), (8, True)):
            problem = problem_of(shape, itemsize, last)
            usual = settings_of(choose(problem, device))
            found = alternatives(problem, device, usual)
            assert 0 < len(found) <= MOST_ALTERNATIVES and usual not in found


def test_each_measured_problem_has_a_dozen_alternatives_that_the_kernels_take():
    with using("sm_90") as card:
        for problem, _ in measured():
            usual = settings_of(choose(problem, CARDS["sm_90"]))
            found = alternatives(problem, CARDS["sm_90"], usual)
            assert len(found) == MOST_ALTERNATIVES == 12
            for settings in found:
                plan_files.check_plan(card.native, problem, tuned.Tuned(settings, 1))


@pytest.fixture
def sample_device(threads, monkeypatch):
    """The device that the sample file is for."""
    threads(2)
    monkeypatch.setattr(native, "name_of", lambda _: "a processor")
    with using("portable") as backend:
        yield backend


@pytest.mark.parametrize(
    "saved",
    [
        lambda b: b,
        lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n"),
        lambda b: b.decode().encode("utf-16"),
    ],
)
def test_the_sample_of_format_1_loads_however_an_editor_saved_it(sample_device, tmp_path, saved):
    (tmp_path / "p").write_bytes(saved(SAMPLE.read_bytes()))
    bnkernels.load_plans(str(tmp_path / "p"))
    assert splits_of(sample_device, layer(activation="relu")) == [2, 2]


def test_the_samples_of_format_2_load(sample_device):
    bnkernels.load_plans(SAMPLE.with_name("plans-format-2.json"))
    masked, mask = bnkernels.BatchNorm2d(8, activation="relu"), torch.rand(16, 6, 6) < 0.7
    assert splits_of(sample_device, lambda x: masked(x.requires_grad_(), mask=mask)) == [2, 2]
    for size in (1, 3):
        assert splits_of(sample_device, layer(activation="relu", ghost_size=size)) == [2, 2]
    with using("sm_90") as card:
        assert splits_of(card, layer(activation="relu")) == [1, 1]
        bnkernels.load_plans(SAMPLE.with_name("plans-format-2-gpu.json"))
        assert min(splits_of(card, layer(activation="relu"))) > 1


def group_norm(activation):
    return nn.Sequential(nn.Conv2d(8, 8, 1), bnkernels.GroupNorm(2, 8, activation=activation))


@pytest.mark.parametrize("name", ["portable", "sm_90"])
def test_the_samples_of_format_3_load(sample_device, name):
    models = layer(activation="relu"), group_norm("silu")
    with using(name) as backend:
        assert [splits_of(backend, model) for model in models] == [[1, 1]] * 2
        bnkernels.load_plans(SAMPLE.with_name(f"plans-format-3{'-gpu' * backend.is_gpu}.json"))
        assert [splits_of(backend, model) for model in models] == [[2, 2]] * 2


def test_old_entries_that_the_kernels_cannot_run_give_way(tmp_path):
    """The third pair has a pattern that is no longer used. The last has a pipeline that is too deep
    once it holds the activation's bits."""
    content = json.loads(SAMPLE.with_name("plans-format-3-gpu.json").read_text())
    with using("sm_90") as card:
        bnkernels.load_plans(SAMPLE.with_name("plans-format-3-gpu.json"))
        loaded = [(each.plane, each.backward) for each in tuned.plans[card.native.identity()]]
        assert loaded == [(36, False), (36, True)] * 2 + [(3136, False)]
        check(draw((16, 8, 3, 3), by_sample=True, num_groups=2), activation="relu")
        content["plans"][0]["plan"]["team"] = 5000  # which no release took
        (tmp_path / "p").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=r"plan 1 is refused.*team"):
            bnkernels.load_plans(tmp_path / "p")


def test_format_4_has_the_codes_own_words_and_keeps_a_cluster(tmp_path):
    problem, path = problem_of(SHAPE, 4, False), tmp_path / "plans.json"
    with using("sm_90") as card:
        settings = settings_of(choose(problem, CARDS["sm_90"], "spatial_reduction"))
        plan_files.install(identity := card.native.identity(), {problem: tuned.Tuned(settings, 2)})
        plan_files.write(path, identity)
        plan_files.install(identity, {})
        bnkernels.load_plans(path)
        assert bnkernels.explain(SHAPE).clustered
        content = json.loads(path.read_text())
        assert content["format"] == 4
        assert content["plans"] == [{"problem": problem._asdict(), "plan": settings, "speed_up": 2}]
        content["plans"][0]["plan"]["pattern"] = "columns"
        path.write_text(json.dumps(content))
        with pytest.raises(ValueError, match="pattern must be 'planes'"):
            bnkernels.load_plans(path)


def _edited(change):
    def edit(data):
        content = json.loads(data)
        change(content, content["plans"][1])
        return json.dumps(content).encode()

    return edit


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda data: data[:-20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"\x80\xff" + data, "not JSON"),
        (lambda data: b"[" * 10**5, "not JSON"),
        (lambda data: data + b" " * 2**22, "too large"),
        (lambda data: b"[]", "must have exactly the keys"),
        (_edited(lambda file, _: file.update(format=5, more=1)), "format 5, which is newer"),
        (_edited(lambda file, _: file.update(plans=3)), "plans must be of type list"),
        (_edited(lambda _, entry: entry["plan"].update(team=5000)), "plan 2 is refused.*team"),
        (_edited(lambda _, entry: entry["plan"].update(group=0)), "group is out of range"),
        (_edited(lambda _, entry: entry["plan"].update(team=10**30)), "team is out of range"),
        (_edited(lambda _, entry: entry["plan"].update(team="2")), "team must be of type int"),
        (_edited(lambda _, entry: entry["plan"].update(walk="columns")), "both directions agree"),
        (_edited(lambda _, entry: entry["plan"].pop("fold")), "its plan must have exactly"),
        (_edited(lambda _, entry: entry["problem"].update(itemsize=3)), "describes no tensor"),
        (_edited(lambda _, entry: entry["problem"].update(channels=2**40)), "shape out of range"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(sample_device, tmp_path, edit, words):
    (tmp_path / "p").write_bytes(edit(SAMPLE.read_bytes()))
    with pytest.raises(ValueError, match=words):
        bnkernels.load_plans(tmp_path / "p")
    assert splits_of(sample_device, layer(activation="relu")) == [1, 1]


def test_a_file_for_another_device_is_left_out(sample_device, threads):
    threads(1)
    with pytest.warns(match=r"left out: they are for a processor \(portable, threads: 2\)"):
        bnkernels.load_plans(SAMPLE)
    assert not tuned.plans


def test_a_failed_write_leaves_the_old_file_whole(cpu, tmp_path):
    (path := tmp_path / "plans.json").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError):
        bnkernels.tune(layer(), torch.randn(SHAPE), path=path)
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"
    with pytest.raises(ValueError, match="folder that exists"):
        bnkernels.tune(layer(), torch.randn(SHAPE), path=tmp_path / "none" / "plans.json")


def test_a_device_that_pytorch_serves_is_refused(watched):
    native.backends[torch.device("cpu")] = "a test says so"
    with pytest.raises(RuntimeError, match=r"nothing to tune.*a test says so"):
        bnkernels.tune(layer(), torch.randn(SHAPE))
