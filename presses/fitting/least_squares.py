"""Fitting a bias and values, so that a chunk's kept entries answer as the whole chunk did."""

from typing import NamedTuple

import torch
from torch import Tensor

from presses._maths import solve_positive_definite
from presses.fitting.references import LEAST_LOGIT, References

_FACTOR_BOUNDS = (0.2, 20.0)
_RIDGE = 0.05  # as a share of each entry's own term on the diagonal
_BIAS_FLOOR, _VALUE_FLOOR = 0.001, 0.1  # as shares of the diagonal's median
_HELD_BACK = 8  # one position in so many tests the fit, and takes no part in it
_LEAST_WEIGHT = 1e-7
_TINY = 1e-12


class Fit(NamedTuple):
    added_bias: Tensor  # [H, J]
    values: Tensor  # [H, J, D]


class _Rows(NamedTuple):
    """A row for each query, `[H, rows, ...]`. The letters are those of docs/condense.md."""

    attention: Tensor  # X: a kept entry's weight, with the uncompressed softmax's denominator
    importance: Tensor  # √w
    shares: Tensor  # m
    outputs: Tensor  # o
    rest_outputs: Tensor  # r

    def weights_and_targets(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """A and b, times √w: with these factors t, values V give the error `A @ V - b`."""
        totals = (self.attention @ factors + 1 - self.shares).clamp(min=_LEAST_WEIGHT)  # Z
        weights = (self.attention * factors.mT).mul_(self.importance / totals)
        return weights, self.importance * (self.outputs - self.rest_outputs / totals)

    def error(self, factors: Tensor, values: Tensor) -> Tensor:
        """`[H, 1, 1]`: the squared error of the attention outputs."""
        weights, targets = self.weights_and_targets(factors)
        return (weights @ values - targets).square().sum((1, 2), keepdim=True)


@torch.no_grad()
def fitted(references: References, logits: Tensor, values: Tensor) -> Fit:
    """From the kept entries' logits `[H, G, Q, J]`, as they will be stored, and their values.

    A logit is -inf where a query sees no such entry. A head keeps its values, and gets no bias,
    unless the fit lowers its error on the queries that were held back.
    """
    attention = (logits - references.log_sums).clamp_(LEAST_LOGIT, -LEAST_LOGIT / 2).exp_()
    attention.masked_fill_(attention < _LEAST_WEIGHT, 0)
    importance = references.weights.sqrt()
    fields = attention, importance, references.shares, references.outputs, references.rest_outputs
    held_back = _Rows(*(x[:, :, ::_HELD_BACK].flatten(1, 2) for x in fields))
    is_fitted = torch.arange(attention.shape[2], device=attention.device) % _HELD_BACK != 0
    rows = _Rows(*(x.flatten(1, 2) for x in fields))
    rows = rows._replace(importance=(importance * is_fitted[:, None]).flatten(1, 2))

    values, ones = values.float(), torch.ones_like(attention[:, 0, 0, :, None])
    scaled = rows.attention * rows.importance
    factors = _ridge(scaled, rows.shares * rows.importance, ones, _BIAS_FLOOR)
    factors = factors.clamp(*_FACTOR_BOUNDS)
    new_values = _ridge(*rows.weights_and_targets(factors), values, _VALUE_FLOOR)

    helps = held_back.error(factors, new_values) < held_back.error(ones, values)  # not if NaN
    return Fit(factors.where(helps, 1).log()[..., 0], new_values.where(helps, values))


def _ridge(inputs: Tensor, targets: Tensor, start: Tensor, floor: float) -> Tensor:
    """The solution of `inputs @ x = targets`, shrunk towards `start`."""
    gram = inputs.mT @ inputs
    diagonal = gram.diagonal(dim1=1, dim2=2)
    median = diagonal.where(diagonal > 0, torch.nan).nanmedian(1, keepdim=True).values
    diagonal += _RIDGE * diagonal + floor * median.nan_to_num(0) + _TINY
    return start + solve_positive_definite(gram, inputs.mT @ (targets - inputs @ start))
