"""The matrices of a model's linear layers."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kvcomp.errors import UnsupportedError


def output_projection(attention: nn.Module) -> Tensor:
    """The weight that maps the joined heads to the model's width, `[heads * D, width]`."""
    for name in ("o_proj", "c_proj", "out_proj", "dense"):
        projection = getattr(attention, name, None)
        if isinstance(projection, Conv1D) and not projection.weight.is_meta:
            return projection.weight
        if type(projection) is nn.Linear and not projection.weight.is_meta:
            return projection.weight.T
    raise UnsupportedError(
        f"{type(attention).__name__} has no plain output projection in memory: it may be "
        "quantised, offloaded or adapted. Use a press that does not read it."
    )
