import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from backends import EVERY, FASTEST, MAIN, using
from bnkernels._fallback import notices
from bnkernels._measuring import compare, plan_files, racing
from bnkernels._runtime import tuned

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("BNKERNELS_TEST_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Tests compare convolutions' results to the bit, or to float32's bound. On a card they would
# otherwise add in any order, and round their inputs to TF32.
torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
LONG = (
    "test_a_mask_with_every_activation_and_the_residual",
    "test_each_kind_of_mask_in_every_pattern",
    "test_in_every_pattern_with_every_activation",
    "test_matches_the_composition",
    "test_matches_the_whole_batch",
    "test_meets_the_bounds_in_every_pattern",
)


def pytest_addoption(parser):
    parser.addoption(
        "--tb-at-once",
        action="store_true",
        help="print each failure when it happens, so that a run that is killed has shown them",
    )


class _FailuresAtOnce:
    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.get_terminal_writer()
            terminal.line(f"\n{report.nodeid}\n{report.longreprtext}")
            terminal.flush()


def pytest_configure(config):
    if config.getoption("--tb-at-once"):
        config.pluginmanager.register(_FailuresAtOnce(config))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier builds and runs one emulated card, and leaves the other to the slow one. It
    runs the LONG tests on the widest instruction set alone."""
    for item in items:
        is_long = item.originalname in LONG and FASTEST not in item.name
        only_plans = item.path.parent.name == "dispatch" and "main_backend" not in item.fixturenames
        if is_long or ("gfx" in item.name and not only_plans):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    notices._given.clear()  # pyproject.toml makes an unexpected hand-off an error


def _proving_that_kernels_ran(name):
    with using(name) as backend:
        yield backend
    assert backend.calls, "no kernel ran"


@pytest.fixture(params=EVERY)
def backend(request):
    """Each instruction set, both emulated cards, and a real GPU if there is one."""
    yield from _proving_that_kernels_ran(request.param)


@pytest.fixture(params=MAIN)
def main_backend(request):
    """The same with only the widest instruction set."""
    yield from _proving_that_kernels_ran(request.param)


@pytest.fixture
def cpu():
    yield from _proving_that_kernels_ran(FASTEST)


@pytest.fixture
def watched():
    """The CPU back end, for tests that count its calls themselves."""
    with using(FASTEST) as backend:
        yield backend


@pytest.fixture
def threads():
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield torch.set_num_threads


@pytest.fixture
def brief_and_untuned(monkeypatch):
    """For the tests of `compare` and `tune`."""
    monkeypatch.setattr(compare, "LEAST_ROUNDS", 2)
    monkeypatch.setattr(compare, "MOST_ROUNDS", 2)
    monkeypatch.setattr(racing, "SHORTEST_SAMPLE", 0)
    yield
    for identity in list(tuned.plans):
        plan_files.install(identity, {})
    tuned.plans.clear()
