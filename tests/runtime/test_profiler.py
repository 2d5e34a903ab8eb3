"""torch's profiler shows each kernel under a name of ours."""

import pytest
import torch
from torch import nn

import bnkernels


def _ours_in(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [event.name for event in events if event.name.startswith("bnkernels")]


@pytest.fixture
def model(main_backend):
    layers = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 3))
    return bnkernels.convert(layers.to(main_backend.device), fuse=True)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_each_direction_has_its_name(model, main_backend):
    x = torch.randn(4, 3, 5, 5, device=main_backend.device)

    def step():
        with bnkernels.recompute():
            loss = model(x).sum()
        loss.backward()

    assert _ours_in(step) == [f"bnkernels::{k}_kernel" for k in ("forward", "rebuild", "backward")]
    with torch.inference_mode():
        assert _ours_in(lambda: model.eval()(x)) == ["bnkernels::forward_kernel"]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("variant", ["channel_parallel", "spatial_reduction"])
def test_the_variant_shows_inside_each_kernel(model, main_backend, variant):
    model[0].variant = variant
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.randn(4, 3, 5, 5, device=main_backend.device)).sum().backward()
    parents = [event.cpu_parent.name for event in profile.events() if event.name == variant]
    assert sorted(parents) == ["bnkernels::backward_kernel", "bnkernels::forward_kernel"]
