"""What training leaves switched on in a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from kvcomp.errors import UnsupportedError


def modules_in_training(model: nn.Module) -> list[nn.Module]:
    """An adapter that was added to a loaded model is among them, though the model is not."""
    return [module for module in model.modules() if module.training]


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Turn the modules' dropout and gradient checkpointing off for a while."""
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module in modules:
            module.training = True


def check_no_checkpointing(model: nn.Module) -> None:
    if any(getattr(x, "gradient_checkpointing", False) for x in modules_in_training(model)):
        raise UnsupportedError(
            "Gradient checkpointing makes the layers drop the cache, as the backward pass would "
            "write it again. Turn checkpointing off, or call `model.eval()`: gradients still flow."
        )
