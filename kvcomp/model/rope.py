"""A layer's rotary embedding, read from the model's own code and checked against it."""

import inspect
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvcomp.errors import UnsupportedError
from kvcomp.model.calls import attention_named
from kvcomp.model.config import rope_settings

_PROBE_NAME = "kvcomp_probe"


class _Probed(Exception):
    """Ends a probing call at the attention function, carrying the queries and keys."""


def _stop_at_attention(module: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> None:
    raise _Probed(query.unflatten(1, (key.shape[1], -1)), key)


class Rope:
    """Layers differ in which channels they pair, how many turn, and whether any do."""

    def __init__(self, decoder: Any, module: Any) -> None:
        self._module, self._config = module, decoder.config
        self._rotary: Any = getattr(decoder, "rotary_emb", None)
        self.exists = self._rotary is not None or bool(rope_settings(decoder.config))
        self._multi_axis = any("mrope_section" in x for x in rope_settings(decoder.config))
        self._multi_axis |= hasattr(self._rotary, "mrope_section")

    def before_rope(self, hidden_states: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The module's queries `[H, G, Q, D]` and keys `[H, Q, D]` with RoPE switched off."""
        cos, sin = (x.to(hidden_states.dtype) for x in self._tables(position_ids))
        return self._probe(hidden_states, position_ids, torch.ones_like(cos), torch.zeros_like(sin))

    def mean_rotation(self, position_ids: Tensor, like: Tensor) -> Tensor:
        """`[D, D]`: `u @ matrix` applies RoPE with its tables averaged over these positions."""
        identity = torch.eye(like.shape[-1], device=like.device)
        if (apply := self._rotation(like)) is None:
            return identity
        cos, sin = (x.mean(0).expand(1, len(identity), -1) for x in self._tables(position_ids))
        return apply(identity[None], cos, sin)[0]

    def move(self, vectors: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Turn `[H, T, D]` from position ids `old` to `new`, without scaling them again."""
        if not self.exists:
            raise UnsupportedError("This model has no RoPE, so its keys cannot be re-rotated.")
        if (apply := self._rotation(vectors)) is None:
            return vectors
        (cos_a, sin_a), (cos_b, sin_b) = (
            [table.unflatten(0, ids.shape) for table in self._tables(ids.flatten())]
            for ids in (old, new)
        )
        scale = cos_a**2 + sin_a**2
        cos, sin = (cos_b * cos_a + sin_b * sin_a) / scale, (sin_b * cos_a - cos_b * sin_a) / scale
        return apply(vectors.float(), cos, sin).to(vectors.dtype)

    def _tables(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin `[T, R]` in float32, at the frequencies now in force."""
        if self._rotary is None:
            raise self._out_of_reach()
        ids = position_ids.expand(3, 1, -1) if self._multi_axis else position_ids[None]
        arguments = [torch.empty(0, device=ids.device), ids]
        if "layer_type" in self._signature:
            arguments.append(self._config.layer_types[self._module.layer_idx])
        # Unwrapped: its decorator would update a length-dependent RoPE's state.
        tables = inspect.unwrap(type(self._rotary).forward)(self._rotary, *arguments)
        if not isinstance(tables, tuple):
            raise self._out_of_reach()
        return tables[0][0], tables[1][0]

    @cached_property
    def _signature(self) -> Any:
        return inspect.signature(type(self._rotary).forward).parameters

    def _probe(
        self, hidden: Tensor, ids: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        AttentionInterface.register(_PROBE_NAME, _stop_at_attention)
        try:
            with attention_named([self._module], _PROBE_NAME):
                self._module.forward(
                    hidden[None],
                    position_embeddings=(cos[None], sin[None]),
                    position_ids=ids[None],
                    attention_mask=None,
                )
        except _Probed as probed:
            return probed.args[0][0], probed.args[1][0]
        raise self._out_of_reach()

    def _rotation(self, like: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """What turns `[H, T, D]` by tables `[H, T, R]`; None if this layer does not."""
        if not self.exists:
            return None
        if "_checked" not in vars(self):
            self._checked = self._find_rotation(like)
        return self._checked

    def _find_rotation(self, like: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        ids = torch.tensor([3, 1000], device=like.device)
        noise = torch.randn(2, self._config.hidden_size, generator=torch.Generator().manual_seed(0))
        dtype = next(p.dtype for p in self._module.parameters() if p.is_floating_point())
        hidden, (cos, sin) = noise.to(like.device, dtype), self._tables(ids)
        before = self.before_rope(hidden, ids)[1].float()
        after = self._probe(hidden, ids, cos.to(dtype), sin.to(dtype))[1].float()
        if torch.equal(before, after):
            return None
        stock = getattr(sys.modules[type(self._module).__module__], "apply_rotary_pos_emb", None)
        for width in (cos.shape[-1], 2 * cos.shape[-1]) if stock else ():
            apply = _applying(stock, width)
            try:
                if (apply(before, cos[None], sin[None]) - after).norm() < 0.02 * after.norm():
                    return apply
            except (RuntimeError, TypeError):  # the tables are not of this width
                continue
        raise self._out_of_reach()

    def _out_of_reach(self) -> UnsupportedError:
        return UnsupportedError(
            f"kvcomp cannot reproduce the RoPE of {type(self._module).__name__}. "
            "Use a press that neither reads vectors before RoPE nor rotates them."
        )


def _applying(stock: Any, width: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def apply(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        turning = vectors[:, None, :, :width]
        return torch.cat([stock(turning, turning, cos, sin)[0][:, 0], vectors[..., width:]], dim=-1)

    return apply
