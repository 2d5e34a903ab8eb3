"""Ghost batches in stock operations, for TorchScript and for a layer that was reverted."""

from typing import Any

from torch import Tensor

from .._fallback import segments


def forward(self: Any, input: Tensor) -> Tensor:
    """The forward of torch's batch norms, with a `ghost_size`. `_whole_batch` is torch's own."""
    # TorchScript leaves out a branch only if its test stands alone.
    if hasattr(self, "ghost_size"):  # noqa: SIM102
        if self.ghost_size is not None:  # noqa: SIM102
            if self.training:
                self._check_input_dim(input)
                tracks, counter = self.track_running_stats, self.num_batches_tracked
                momentum = 0.0
                if self.momentum is not None:
                    momentum = float(self.momentum)
                elif tracks and counter is not None:
                    momentum = 1 / float(counter + 1)
                mean = self.running_mean if tracks else None
                var = self.running_var if tracks else None
                output = segments.as_stock(
                    input, self.ghost_size, mean, var, self.weight, self.bias, momentum, self.eps
                )
                if tracks and counter is not None:
                    counter.add_(1)
                return output
    return self._whole_batch(input)
