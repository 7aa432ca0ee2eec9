"""Cartridges (arXiv 2506.06266)."""

from dataclasses import dataclass, field

import torch

from kvcomp import ContextView, LayerView
from presses._distillation import DistillingPress


@dataclass
class CartridgesPress(DistillingPress):
    """Start from the first tokens' entries, and train them to answer as the whole cache does.

    The model writes the questions and the answers itself. The first token's entries are not
    trained, and no entry gets a bias.

    Args:
        answers: The number of questions that the model asks about the context, and answers.
        steps: The number of training steps.
        batch_size: The number of answers in a step.
        learning_rate: That of Adam.
        seed: The seed for the questions and the batches.
    """

    learning_rate: float = field(default=2e-2, kw_only=True)
    gives_no_bias = True
    differs_from_paper = "far less self-study"

    @torch.no_grad()
    def finish(self, context: ContextView) -> None:
        if all(layer.fits_in(self.quota(layer)) for layer in context.layers.values()):
            return
        starts = {index: _start(x, self.quota(x)) for index, x in context.layers.items()}
        options = {"trains_bias": False, "trains_first_token": False}
        self._distil(context, self._lessons(context), starts, **options, greedy_weight=0)


def _start(layer: LayerView, count: int) -> LayerView:
    """The first entries, with their keys turned so that a question follows them directly.

    A head whose sliding window has left the first token starts from its newest entries.
    """
    has_first = (layer.positions == 0).any(1, keepdim=True)
    kept = layer.keep_top(layer.rank(layer.positions.where(~has_first, -layer.positions)), count)
    gap = layer.seen - 1 - kept.positions[:, -1:]
    return kept.edit(keys=kept.rotated_keys(kept.positions, kept.positions + gap))
