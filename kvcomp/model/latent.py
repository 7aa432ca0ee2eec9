"""Latent attention, as in DeepSeek-V2 and V3.

For each token the model caches one latent `[L]` and one RoPE key `[R]`, which all heads share. A
matrix for each head expands the latent to the rest of that head's key, and another to its value.

kvcomp stores the same two vectors as one KV head: the RoPE key as its key, and the latent as its
value. It reads them without expanding them. The key matrix is applied to the query instead, which
is called absorbing it, and the value matrix to the output. An absorbed query `[R + L]` is then
multiplied with the *joined key*: the RoPE key followed by the latent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.projections import matrix_in_place_of

_TOLERANCE = 0.1  # of a key's length: far above any rounding, and far below a wrong layout
_checked: WeakSet[Any] = WeakSet()


class LatentEditError(UnsupportedError):
    """A press has done what cannot be stored as latents. The message says what that was."""


@contextmanager
def naming_the_press(name: str) -> Iterator[None]:
    """A view does not know which press has called it, so the engine completes the message."""
    try:
        yield
    except LatentEditError as error:
        raise UnsupportedError(
            f"{name} {error}, but this model has latent attention: one stored vector is a token's "
            "value and also most of its key. Use a press that evicts, re-rotates or gives a bias, "
            "and pass `bits=` to store the latents in fewer bits."
        ) from error


def latent_sizes(module: Any) -> tuple[int, int] | None:
    """`R` and `L`, or None for an attention module that caches keys and values."""
    if getattr(module, "kv_b_proj", None) is None:
        return None
    return module.qk_rope_head_dim, module.kv_lora_rank


def joined_keys(rope_keys: Tensor, latents: Tensor) -> Tensor:
    return torch.cat([rope_keys, latents], dim=-1)


@dataclass(frozen=True, eq=False)
class LatentMaps:
    """The matrices of a layer's G heads. `N` channels of a key are not turned by RoPE."""

    to_keys: Tensor  # [G, L, N]
    to_values: Tensor  # [G, L, D]

    @classmethod
    def of(cls, module: Any, latents: Tensor, values: Tensor) -> "LatentMaps":
        """For a call with these latents `[B, 1, T, L]`, and their values `[B, G, T, D]`."""
        heads, value_size = values.shape[1], values.shape[3]
        matrix = matrix_in_place_of(module.kv_b_proj, latents.shape[3], values)
        by_head = matrix.unflatten(1, (heads, -1)).transpose(0, 1)
        return cls(by_head[..., :-value_size], by_head[..., -value_size:])

    def absorbed(self, queries: Tensor) -> Tensor:
        """`[..., G, Q, R + L]` from the model's own queries `[..., G, Q, N + R]`."""
        unturned = self.to_keys.shape[2]
        for_latents = torch.einsum("...gqn,gln->...gql", queries[..., :unturned], self.to_keys)
        return torch.cat([queries[..., unturned:], for_latents], dim=-1)

    def head_outputs(self, mean_latents: Tensor) -> Tensor:
        """`[..., G, Q, D]` from attention's weighted sums of latents `[..., G, Q, L]`."""
        return torch.einsum("...gql,gld->...gqd", mean_latents, self.to_values)

    def expanded(self, rope_keys: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Keys `[B, G, T, N + R]` and values `[B, G, T, D]`, from `[B, 1, T, R or L]`."""
        unturned, values = (
            torch.einsum("btl,gld->bgtd", latents[:, 0], x) for x in (self.to_keys, self.to_values)
        )
        return torch.cat([unturned, rope_keys.expand(-1, len(self.to_keys), -1, -1)], -1), values

    def check_once(
        self, module: Any, stored: tuple[Tensor, Tensor], attended: tuple[Tensor, Tensor]
    ) -> None:
        """Refuse a module whose keys and values are not what these maps make of its latents."""
        if torch.compiler.is_compiling() or module in _checked:
            return
        ours = self.expanded(*(x[:, :, -1:] for x in stored))
        for own, theirs in zip(ours, (x[:, :, -1:].float() for x in attended), strict=True):
            if own.shape != theirs.shape or (own - theirs).norm() > _TOLERANCE * theirs.norm():
                raise UnsupportedError(
                    f"{type(module).__name__} has latent attention, but its keys and values are "
                    "not linear in the latents that it caches, so kvcomp cannot read those."
                )
        _checked.add(module)
