"""How gradients pass through entries that are stored as codes.

Rounding has no useful derivative, so the gradient passes *straight through* it: the decoded
vector's gradient is given to the vector that was encoded. Whole-number codes cannot hold an
autograd graph, so a segment holds a *link* beside them: zeros that take no storage, and have the
graph of the encoded vectors. Adding the link to the decoded vectors joins the two.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kvcomp.cache.codecs import Codec, Encoded, HalfCodec
from kvcomp.errors import UnsupportedError

LINK = ".link"  # a segment's columns `keys.link` and `values.link` are `[N, D]`
_Holder = TypeVar("_Holder")


@contextmanager
def gradients_on(wanted: bool = True) -> Iterator[None]:
    """If `wanted`, undo any `no_grad` or `inference_mode` for a while. Otherwise do nothing."""
    if not wanted:
        yield
        return
    with torch.inference_mode(False), torch.enable_grad():
        yield


def is_tracked(tensor: Tensor | None) -> bool:
    """Whether autograd records what is now computed from it."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def rounds(codec: Codec | None, codes: Tensor) -> bool:
    """Whether gradients pass straight through. Otherwise autograd follows the codec's own steps.

    A cast to float16 counts as rounding, as a gradient in float16 would lose its small numbers.
    """
    is_continuous = codes.is_floating_point() and codes.element_size() > 1
    return codec is not None and (type(codec) is HalfCodec or not is_continuous)


def differentiable(codec: Codec, encoded: Encoded, vectors: Tensor, positions: Tensor) -> Encoded:
    """What to store, given what the codec made of the detached `vectors`."""
    if not rounds(codec, encoded.codes):
        if not is_tracked(vectors):
            return encoded
        with torch.autocast(vectors.device.type, enabled=False):
            return codec.encode(vectors, positions)
    reason = (
        f"{type(codec).__name__} rounds, so the gradient passes straight through it to the keys or "
        "values, and a tensor that the codec itself holds would get none. Detach that tensor, or "
        "apply it with layer.edit(...) before you encode."
    )

    def constant(part: Tensor) -> Tensor:
        """As the vectors were detached, any graph leads to the codec's own tensors."""
        if is_tracked(part):
            return refusing_backward(part.detach(), [part], reason)
        return part.detach()

    scales = None if encoded.scales is None else constant(encoded.scales)
    tables = {name: constant(table) for name, table in encoded.tables.items()}
    return Encoded(constant(encoded.codes), scales, tables)


def refusing_backward(output: Tensor, sources: Iterable[Tensor], reason: str) -> Tensor:
    """A copy of `output` that raises if the gradient of any of its `sources` is asked for."""
    return _Refusal.apply(reason, output, *sources)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.reason = reason
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise UnsupportedError(ctx.reason)


def link_to(vectors: Tensor) -> Tensor:
    """Zeros of the vectors' shape, whose gradient goes to the vectors."""
    return _Link.apply(vectors)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        return vectors.new_zeros(()).expand_as(vectors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def with_small_links(columns: dict[str, Tensor]) -> dict[str, Tensor]:
    """A segment's columns, after a copy has given its links storage of their own."""
    return {name: link_to(x) if name.endswith(LINK) else x for name, x in columns.items()}


def deep_copy(holder: _Holder, tensors: Iterable[Tensor], memo: dict[int, Any]) -> _Holder:
    """For `__deepcopy__`. torch copies no tensor that has a graph, so the twin shares those.

    That is safe for a cache, which never writes to such a tensor.
    """
    memo.update({id(tensor): tensor for tensor in tensors if tensor.grad_fn is not None})
    twin = memo[id(holder)] = copy.copy(holder)
    vars(twin).update(copy.deepcopy(vars(holder), memo))
    return twin


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, which saves nothing for a backward pass, and runs again in one."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
