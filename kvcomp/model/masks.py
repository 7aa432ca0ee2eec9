"""The model's mask, held as a description instead of a tensor.

transformers builds one mask per layer type, sized from one layer. kvcomp's mask function
returns the description, and each layer builds what its own entries need.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from kvcomp.errors import UnsupportedError
from kvcomp.model.stock_attention import ATTENTION_NAME
from kvcomp.model.stock_attention import check_mask_rule

_OWN_MASKS = (
    "A model that builds its own masks, or that attends by itself, is not supported. An attention "
    "`forward` must pass its mask on to transformers' attention interface."
)


class MaskSpec:
    """What the model asked of the mask function."""

    ndim = 4  # to transformers: a finished mask, to pass on as it is

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        if isinstance(request["q_offset"], Tensor):  # a StaticCache advances it in place
            request["q_offset"] = request["q_offset"].clone()
        self._future_masks: dict[int | None, Tensor | None] = {}
        self._customised = not request.get("allow_is_causal_skip", True)
        self._window: int | None = request.get("local_size")
        self.padding: Tensor | None = request.get("attention_mask")  # [B, slots], True for tokens
        if self.padding is not None:
            missing = request["kv_offset"] + request["kv_length"] - self.padding.shape[1]
            self.padding = F.pad(self.padding, (0, max(0, missing)))

    def __getitem__(self, index: Any) -> "MaskSpec":
        """`mask[:, :, -n:, :]`, which layers with shared KV take to skip most of a prompt."""
        others = [*index[:2], *index[3:]] if isinstance(index, tuple) and len(index) > 2 else [0]
        if any(x != slice(None) for x in others) or not isinstance(index[2], slice):
            raise UnsupportedError(_OWN_MASKS)
        kept = range(self._request["q_length"])[index[2]]
        if len(kept) == self._request["q_length"]:
            return self
        moved = {"q_offset": self._request["q_offset"] + kept.start, "q_length": len(kept)}
        return MaskSpec(self._request | moved)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        raise UnsupportedError(_OWN_MASKS)

    @property
    def dtype(self) -> Any:
        raise UnsupportedError(_OWN_MASKS)

    @property
    def offsets(self) -> tuple[Any, int]:
        """The slots of the first query and of the first key, in a stock cache."""
        return self._request["q_offset"], self._request["kv_offset"]

    def window(self, declared: int | None) -> int | None:
        """The window, or the chunk. A customised mask may hide it; the layer then declares it."""
        return declared if self._window is None and self._customised else self._window

    def left_padding(self) -> Tensor | int:
        """`[B, 1]`: the slots before each row's first token, from which chunks are counted."""
        return 0 if self.padding is None else (self.padding.cumsum(1) == 0).sum(1, keepdim=True)

    def future_mask(self, window: int | None, chunked: bool) -> Tensor | None:
        """`[B, Q, Q]`: the later tokens that a token sees, as within an image in Gemma3."""
        if not self._customised or self._request["q_length"] == 1:
            return None
        if window not in self._future_masks:
            self._future_masks[window] = self._compare_with_causal(window, chunked)
        return self._future_masks[window]

    def _compare_with_causal(self, window: int | None, chunked: bool) -> Tensor | None:
        unpadded: dict[str, Any] = {"attention_mask": None, "allow_is_bidirectional_skip": False}
        mask = sdpa_mask(**self._request | unpadded)
        assert mask is not None
        mask = mask[:, 0]
        first_query, first_key = map(int, self.offsets)
        queries = torch.arange(mask.shape[1], device=mask.device) + first_query
        distance = queries[:, None] - torch.arange(mask.shape[2], device=mask.device) - first_key
        reach: Any = window or 2**62
        if chunked:
            reach = ((queries - self.left_padding()) % reach + 1)[..., None]
        causal = (distance >= 0) & (distance < reach)
        future = mask & (distance < 0)
        if ((mask & ~future) != causal).any() or (first_query and future.any()):
            raise UnsupportedError(
                "The model asks for a mask that is neither causal nor a window or a chunk, "
                "as for packed sequences. Pass each sequence as a row of its own."
            )
        return future[:, :, : mask.shape[1]] if future.any() else None


def padding_of(mask: Any) -> Tensor | None:
    """The 2D padding mask in a model's `attention_mask`, which `generate` may have prepared."""
    if isinstance(mask, dict):
        specs = [spec for spec in mask.values() if isinstance(spec, MaskSpec)]
        mask = specs[0] if specs else next(iter(mask.values()))
    if isinstance(mask, MaskSpec):
        return mask.padding
    if mask is not None and mask.ndim != 2:
        raise UnsupportedError(
            f"attention_mask has shape {tuple(mask.shape)}. Each layer builds its own 4D mask, "
            "so pass the 2D padding mask."
        )
    return None if mask is None else mask.bool()


def register_attention(attention: Callable[..., Any]) -> None:
    """Make the name known. No model uses it outside `attach`."""
    AttentionInterface.register(ATTENTION_NAME, attention)
    AttentionMaskInterface.register(ATTENTION_NAME, _describe)


def _describe(**request: Any) -> MaskSpec:
    given = request.get("attention_mask")
    if not torch.compiler.is_compiling():
        check_mask_rule(request.get("mask_function"))
    return given if isinstance(given, MaskSpec) else MaskSpec(request)
