"""`freeze` inside Lightning's own Trainer. .ci/run installs it for this."""

import copy

import pytest
import torch

import bnkernels
from models import images, twins

lightning = pytest.importorskip("lightning")


class Task(lightning.LightningModule):
    def __init__(self, body, thaws_at):
        super().__init__()
        self.body, self.thaws_at = body, thaws_at

    def on_train_epoch_start(self):
        if self.current_epoch == self.thaws_at:
            bnkernels.unfreeze(self)

    def training_step(self, batch):
        return self.body(batch).sin().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(converts, thaws_at=None, callbacks=()):
    """Three epochs of two steps. Returns the buffers from before, and after."""
    body = twins(fuse=True)[not converts]
    body(images())
    task, loader = bnkernels.freeze(Task(body, thaws_at)), torch.utils.data.DataLoader(images(8), 4)
    before = copy.deepcopy(dict(body.named_buffers()))
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=[*callbacks], **dict.fromkeys(quiet, False)
    )
    trainer.fit(task, loader, loader)
    return before, dict(body.named_buffers())


@pytest.mark.parametrize("converts", [False, True])
def test_layers_train_once_they_are_unfrozen_after_a_validation(watched, converts):
    _, after = fit(converts, thaws_at=1)
    assert {int(count) for name, count in after.items() if "tracked" in name} == {1 + 2 * 2}
    assert bool(watched.calls) == converts


@pytest.mark.parametrize("averages", [False, True])
@pytest.mark.parametrize("converts", [False, True])
def test_the_statistics_are_kept(converts, averages):
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    torch.testing.assert_close(*fit(converts, callbacks=[averaging] * averages), rtol=0, atol=0)
