"""Whole models that were saved. Never regenerate a fixture: each is what a release really wrote.
The one for 0.1 is opened in test_convert.py, whose classes it names."""

import io
from pathlib import Path

import pytest
import torch

RELEASE_02 = torch.load(Path(__file__).parents[1] / "pickled-0.2.pt")


def stored_model(name, load=lambda file: torch.load(file, weights_only=False)):
    stored = RELEASE_02["models"][name]
    for package in stored["needs"]:
        pytest.importorskip(package)
    return load(io.BytesIO(stored["saved"].numpy().tobytes()))


def assert_as_stored(model, name, backend):
    stored = RELEASE_02["models"][name]
    with torch.no_grad():
        torch.testing.assert_close(model.train()(RELEASE_02["input"]), stored["output"])
    torch.testing.assert_close(model.state_dict(), stored["state"])
    assert [call.activation for call in backend.calls] == stored["activations"]


@pytest.mark.parametrize("name", RELEASE_02["models"])
def test_a_model_pickled_by_release_02_still_opens(watched, name):
    assert_as_stored(stored_model(name), name, watched)
