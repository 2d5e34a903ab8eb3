"""Whole models that were saved. Never regenerate a fixture: each is what a release really wrote.
The one for 0.1 is opened in test_convert.py, whose classes it names."""

import copy
import io
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch

import bnkernels
from bnkernels._derived import restore
from models import images, twins

STORED = {}
for release in ("0.2", "0.3", "0.4", "0.5"):
    fixture = torch.load(Path(__file__).parents[1] / f"pickled-{release}.pt")
    for name, stored in fixture["models"].items():
        STORED[f"{release}: {name}"] = stored | {"input": fixture["input"]}


def stored_model(name, load=lambda file: torch.load(file, weights_only=False)):
    stored = STORED[name]
    for package in stored["needs"]:
        pytest.importorskip(package)
    return load(io.BytesIO(stored["saved"].numpy().tobytes()))


def assert_as_stored(model, name, backend):
    stored = STORED[name]
    with torch.no_grad():
        torch.testing.assert_close(model.train()(stored["input"]), stored["output"])
    torch.testing.assert_close(model.state_dict(), stored["state"])
    assert [call.activation for call in backend.calls] == stored["activations"]


@pytest.mark.parametrize("name", STORED)
def test_a_model_pickled_by_an_earlier_release_still_opens(watched, name):
    assert_as_stored(stored_model(name), name, watched)


def load_safely(file):
    """With every global that the file names allowed, and no other."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    assert not any(name.startswith("builtins") for name in names)
    file.seek(0)
    with torch.serialization.safe_globals([*map(pkgutil.resolve_name, names)]):
        return torch.load(file, weights_only=True)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", [name for name in STORED if "torch.fx" not in name])
def test_loading_with_weights_only(watched, name, saved_again):
    """torch cannot load any graph of torch.fx in this way."""
    model = stored_model(name, load_safely)
    if saved_again:
        torch.save(model.train(), file := io.BytesIO())
        model = load_safely(io.BytesIO(file.getvalue()))
    assert_as_stored(model, name, watched)


@pytest.mark.parametrize(("kind", "base"), [("fused", print), ("layer", dict), ("", torch.nn.ReLU)])
def test_restore_makes_nothing_but_our_kinds_of_module(kind, base):
    with pytest.raises(pickle.UnpicklingError, match="makes no class"):
        restore(kind, base, ())


@pytest.mark.parametrize("name", ["freeze, on stock layers", "freeze, on converted layers"])
def test_layers_that_release_02_froze_keep_their_statistics(name):
    model = stored_model(f"0.2: {name}").train()
    before = copy.deepcopy(model.state_dict())
    torch.optim.swa_utils.update_bn([images()], model)
    model.apply(lambda module: setattr(module, "training", True))(images())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert bnkernels.unfreeze(model)[1].training


def test_a_method_in_the_state_stays_the_fused_one(cpu):
    model = twins(fuse=True)[0]
    model.kept = model.forward
    pickle.loads(pickle.dumps(model)).kept(images())
    assert cpu.calls[0].relu


def test_a_copy_keeps_the_users_subclass_of_a_generated_class():
    model = twins(fuse=True)[0]
    model.__class__ = own = type("Own", (type(model),), {})
    assert type(copy.deepcopy(model)) is type(copy.copy(model)) is own
