"""The matrices of a model's linear layers, however their weights are stored.

Presses read the output projection, and latent attention those that expand its latents.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kvcomp.errors import UnsupportedError
from kvcomp.model.calls import evaluating, modules_in_training

_OUTPUT_PROJECTIONS = ("o_proj", "c_proj", "out_proj", "dense")
# A large input keeps a bias from rounding the weights away. A power of two adds no rounding.
_SCALE_OVER_BIAS = 256
_CHECK_ROWS = 8
# How far a linear map may miss its own matrix, as a share of the output's length.
_FLOAT32_TOLERANCE = 3e-3  # TF32 rounds to 10 bits
_ROUNDED_TOLERANCE = 3e-2  # quantised layers may compute in bfloat16, whatever they are given

_LATENT_TOLERANCE = 0.1  # of a key's length: far above any rounding, and far below a wrong layout
_checked: WeakSet[Any] = WeakSet()


def output_projection(attention: nn.Module, in_features: int, like: Tensor) -> Tensor:
    """The matrix that maps the joined heads to the model's width, `[heads * D, width]`."""
    for name in _OUTPUT_PROJECTIONS:
        if isinstance(projection := getattr(attention, name, None), nn.Module):
            return linear_matrix(projection, in_features, like)
    raise UnsupportedError(
        f"{type(attention).__name__} has no output projection called any of "
        f"{', '.join(_OUTPUT_PROJECTIONS)}. Use a press that does not read it."
    )


def linear_matrix(module: nn.Module, in_features: int, like: Tensor) -> Tensor:
    """`[in_features, out_features]`, such that `module(x)` is `x @ matrix` plus any bias.

    `like` has the dtype and the device of the module's input, and so has the result. A plain
    layer gives a view of its weight, which must not be written. Any other (adapted, quantised,
    offloaded) is run on the identity matrix, and is refused if it turns out not to be linear.

    That costs as much as `in_features` tokens through this one layer, and one wait for the device.
    Nothing is remembered: a copy would undo what quantising saved, and go stale when an adapter is
    switched. A caller that needs the matrix at every step should keep it for its own run.
    """
    if _is_plain(module):
        weight = module.get_parameter("weight")
        return (weight if isinstance(module, Conv1D) else weight.T).to(like)
    return _probed(module, in_features, like)[0]


@dataclass(frozen=True, eq=False)
class LatentMaps:
    """The matrices of a layer with latent attention, as in DeepSeek-V2 and V3.

    For each token the model caches one latent `[L]` and one RoPE key `[R]`, which all `G` heads
    share. A matrix for each head expands the latent to the other `N` channels of that head's key,
    and another to its value.

    kvcomp stores the same two vectors as one KV head: the RoPE key as its key, and the latent as
    its value. It reads them without expanding them. The key matrix is applied to the query instead,
    which is called absorbing it, and the value matrix to the output. An absorbed query `[R + L]` is
    then multiplied with the *joined key*: the RoPE key followed by the latent.
    """

    to_keys: Tensor  # [G, L, N]
    to_values: Tensor  # [G, L, D]

    @classmethod
    def of(cls, module: Any, latents: Tensor, values: Tensor) -> "LatentMaps":
        """For a call with these latents `[B, 1, T, L]`, and their values `[B, G, T, D]`."""
        heads, value_size = values.shape[1], values.shape[3]
        matrix = _matrix_in_place_of(module.kv_b_proj, latents.shape[3], values)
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
            if (
                own.shape != theirs.shape
                or (own - theirs).norm() > _LATENT_TOLERANCE * theirs.norm()
            ):
                raise UnsupportedError(
                    f"{type(module).__name__} has latent attention, but its keys and values are "
                    "not linear in the latents that it caches, so kvcomp cannot read those."
                )
        _checked.add(module)


def latent_sizes(module: Any) -> tuple[int, int] | None:
    """`R` and `L`, or None for an attention module that caches keys and values."""
    if getattr(module, "kv_b_proj", None) is None:
        return None
    return module.qk_rope_head_dim, module.kv_lora_rank


def joined_keys(rope_keys: Tensor, latents: Tensor) -> Tensor:
    return torch.cat([rope_keys, latents], dim=-1)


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


def _matrix_in_place_of(module: nn.Module, in_features: int, like: Tensor) -> Tensor:
    """As `linear_matrix`, for a caller that computes with it instead of calling the module.

    So the matrix includes what hooks do, and a bias or active dropout is refused.
    """
    is_hooked = bool(module._forward_hooks or module._forward_pre_hooks)
    if _is_plain(module) and not is_hooked and module.bias is None:
        return linear_matrix(module, in_features, like)
    if any(isinstance(x, nn.Dropout) and x.p for x in modules_in_training(module)):
        raise _no_matrix(module, "dropout. Set it to 0, or call `model.eval()`")
    matrix, bias = _probed(module, in_features, like)
    if bias.any():
        raise _no_matrix(module, "a bias, which an adapter or a hook may have added")
    return matrix


def _no_matrix(module: nn.Module, feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"kvcomp reads latents through the matrix of the layer that expands them, and that layer "
        f"({type(module).__name__}) has {feature}."
    )


def _is_plain(module: nn.Module) -> bool:
    """Some libraries quantise an `nn.Linear` in place, by swapping its weight or its `forward`."""
    if type(module) not in (nn.Linear, Conv1D):
        return False
    forward = getattr(module, "_old_forward", module.forward)  # under accelerate's device hook
    weight = getattr(module, "weight", None)
    return (
        # A compiler can follow only the first of these two tests.
        (
            "forward" not in vars(module)
            or getattr(forward, "__func__", None) is type(module).forward
        )
        and type(weight) is nn.Parameter
        and weight.is_floating_point()
        and weight.element_size() > 1
        and not weight.is_meta
    )


def _probed(module: nn.Module, in_features: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix and the bias."""
    scale = 1 if getattr(module, "bias", None) is None else _SCALE_OVER_BIAS
    identity = torch.eye(in_features, dtype=like.dtype, device=like.device)
    mixed = _mixed_signs(in_features, like)
    inputs = torch.cat([scale * identity, mixed, like.new_zeros(1, in_features)])
    try:
        with evaluating(modules_in_training(module)):  # an adapter may have dropout
            outputs = module(inputs[None])[0].to(like.device)
    except (IndexError, ValueError) as error:  # it was set up for the rows or tokens of a call
        raise _not_linear(module) from error
    of_identity, of_mixed, bias = outputs.split([in_features, _CHECK_ROWS, 1])
    matrix = ((of_identity - bias) / scale).to(like.dtype)

    with torch.no_grad():
        missed = (of_mixed.float() - bias - mixed @ matrix).norm()
        is_linear = bool(missed <= _tolerance(module, like) * of_mixed.float().norm())
    if not is_linear:
        raise _not_linear(module)
    return matrix, bias


def _not_linear(module: nn.Module) -> UnsupportedError:
    kind = f"{type(module).__module__}.{type(module).__name__}"
    return UnsupportedError(
        f"kvcomp needs the matrix of a layer that is not linear ({kind}). An adapter that differs "
        "by row or by token, or a quantiser that clips its input, has no single matrix."
    )


def _mixed_signs(in_features: int, like: Tensor) -> Tensor:
    """Rows of ±1/2 that look random, and draw on no random generator.

    Like the identity, they pass unchanged through a layer that quantises its input.
    """
    numbers = torch.arange(_CHECK_ROWS * in_features, device=like.device)
    bits = (numbers * numbers * 40503 + numbers * 9973) % 65521 % 2
    return (bits - 0.5).to(like.dtype).view(_CHECK_ROWS, in_features)


def _tolerance(module: nn.Module, like: Tensor) -> float:
    tensors = chain([like], module.parameters(), module.buffers())
    in_float32 = all(type(x) in (Tensor, nn.Parameter) and x.element_size() >= 4 for x in tensors)
    packed = any(not x.is_floating_point() for x in chain(module.parameters(), module.buffers()))
    return _FLOAT32_TOLERANCE if in_float32 and not packed else _ROUNDED_TOLERANCE
