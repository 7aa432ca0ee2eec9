"""How positions enter a layer: its RoPE, read from the model's own code and checked against it."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from kvcomp.errors import UnsupportedError
from kvcomp.model.calls import CACHE_KEYWORD, attention_named, parameter_names
from kvcomp.model.config import rope_settings
from kvcomp.model.projections import LatentMaps, joined_keys, latent_sizes

_PROBE_NAME = "kvcomp_probe"

_Rotation = Callable[[Tensor, Tensor, Tensor], Tensor]  # of `[H, T, D]` by cos and sin `[H, T, R]`


class Rope:
    """Layers differ in which channels they pair, how many turn, and whether any do."""

    def __init__(self, decoder: Any, module: Any) -> None:
        self._module, self._decoder, self._config = module, decoder, decoder.config
        self._rotary: Any = getattr(decoder, "rotary_emb", None)
        self.exists = self._rotary is not None or bool(rope_settings(decoder.config))
        self._multi_axis = any("mrope_section" in x for x in rope_settings(decoder.config))
        self._multi_axis |= hasattr(self._rotary, "mrope_section")
        self._complex = False  # whether the model holds cos and sin as one complex table

    @property
    def may_turn(self) -> bool:
        """If not, the layer's queries are already as they are before RoPE."""
        return self.exists and Temperature.of(self._module) is None

    def turns(self, like: Tensor) -> bool:
        """Whether the layer turns its keys, of which `like` is any."""
        return self._rotation(like) is not None

    def before_rope(self, hidden_states: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The module's queries `[H, G, Q, D]` and keys `[H, Q, D]` with RoPE switched off."""
        cos, sin = (x.to(hidden_states.dtype) for x in self._tables(ids))
        queries, keys = self._probe(hidden_states, ids, torch.ones_like(cos), torch.zeros_like(sin))
        if (temperature := Temperature.of(self._module)) is not None:
            queries = temperature.corrected(queries[None], 0, ids[None])[0]
        return queries, keys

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
        self._complex = isinstance(tables, Tensor) and tables.is_complex()
        if self._complex:
            return tables[0].real, tables[0].imag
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
        module, catcher = self._module, _LatentCatcher()
        tables: Any = cos[None], sin[None]
        arguments = {
            "position_embeddings": torch.complex(*(x.float() for x in tables))
            if self._complex
            else tables,
            "position_ids": ids[None],
            "attention_mask": None,
        }
        if "shared_kv_states" in parameter_names(module.forward):
            arguments["shared_kv_states"] = {}
        if is_latent := latent_sizes(module) is not None:
            arguments[CACHE_KEYWORD] = catcher
        try:
            with attention_named([module], _PROBE_NAME):
                module.forward(hidden[None], **arguments)
        except _Probed as probed:
            queries, keys, values = probed.args
        else:
            raise self._out_of_reach()
        if is_latent:
            queries = LatentMaps.of(module, catcher.latents, values).absorbed(queries.movedim(1, 2))
            keys = joined_keys(catcher.rope_keys, catcher.latents)
        return queries[0], keys[0]

    def _rotation(self, like: Tensor) -> _Rotation | None:
        """None if this layer does not turn its keys."""
        if not self.exists:
            return None
        if "_checked" not in vars(self):
            self._checked = self._find_rotation(like)
        return self._checked

    def _find_rotation(self, like: Tensor) -> _Rotation | None:
        ids = torch.tensor([3, 1000], device=like.device)
        noise = torch.randn(2, self._config.hidden_size, generator=torch.Generator().manual_seed(0))
        dtype = self._decoder.dtype  # a quantised module may have no weight in its input's dtype
        hidden, (cos, sin) = noise.to(like.device, dtype), self._tables(ids)
        before = self.before_rope(hidden, ids)[1].float()
        after = self._probe(hidden, ids, cos.to(dtype), sin.to(dtype))[1].float()
        if torch.equal(before, after):
            return None
        stock = getattr(sys.modules[type(self._module).__module__], "apply_rotary_pos_emb", None)
        widths = (cos.shape[-1], 2 * cos.shape[-1]) if stock else ()
        for apply in (*(_applying(stock, width) for width in widths), _by_halves, _by_neighbours):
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


@dataclass(frozen=True)
class Temperature:
    """A factor on a layer's queries that grows with their position, as in Llama 4's NoPE layers.

    The model takes the position from the length of its cache and the token's place in the call.
    That is wrong for a row that is padded, or shares its call with others, so kvcomp corrects it.
    After a press has re-rotated the keys, the factor goes by the new, smaller position ids.
    """

    step: int  # the factor rises once in so many positions
    strength: float

    @classmethod
    def of(cls, module: Any) -> "Temperature | None":
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            return cls(module.floor_scale, module.attn_scale)
        return None

    def corrected(self, queries: Tensor, cache_length: Any, positions: Tensor) -> Tensor:
        """Queries `[B, H, G, Q, D]` with the factors of their true `positions` `[B, Q]`."""
        assumed = cache_length + torch.arange(queries.shape[3], device=positions.device)
        ratios = (self._factors(positions) / self._factors(assumed)).to(queries.device)
        return (queries * ratios[:, None, None, :, None]).to(queries.dtype)

    def _factors(self, positions: Tensor) -> Tensor:
        return 1 + self.strength * ((positions + 1) // self.step).float().log1p()


class _Probed(Exception):
    """Ends a probing call at the attention function, carrying the queries, keys and values."""


def _stop_at_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> None:
    raise _Probed(query.unflatten(1, (key.shape[1], -1)), key, value)


class _LatentCatcher:
    """Stands in for the cache, which alone is shown a latent layer's latents."""

    def update(self, latents: Tensor, rope_keys: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.latents, self.rope_keys = latents, rope_keys
        return latents, rope_keys


def _applying(stock: Any, width: int) -> _Rotation:
    def apply(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        turning = vectors[:, None, :, :width]
        return torch.cat([stock(turning, turning, cos, sin)[0][:, 0], vectors[..., width:]], dim=-1)

    return apply


# For models whose own function has another signature. The leading channels are those that turn.


def _by_halves(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A channel is paired with the one that lies half a table further on."""
    width = cos.shape[-1]
    first, second = vectors[..., :width].chunk(2, dim=-1)
    turned = vectors[..., :width] * cos + torch.cat([-second, first], dim=-1) * sin
    return torch.cat([turned, vectors[..., width:]], dim=-1)


def _by_neighbours(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Neighbouring channels are one complex number, and the tables have a column for each pair."""
    width = 2 * cos.shape[-1]
    real, imaginary = vectors[..., 0:width:2], vectors[..., 1:width:2]
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    return torch.cat([turned.flatten(-2), vectors[..., width:]], dim=-1)
