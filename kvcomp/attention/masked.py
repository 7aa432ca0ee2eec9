"""Eager and SDPA attention over a padded view of one layer, under a 4D mask per head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.attention.problem import TILE_ELEMENTS, Problem, Rule


def attend(problem: Problem, fused: bool) -> Tensor:
    """`[B, H, G, Q, D]`, through SDPA if `fused`. Handles every problem."""
    queries = problem.by_context(problem.queries)
    keys, values, positions = _padded_view(problem)
    count, total = queries.shape[2], keys.shape[1]
    if fused and _needs_no_mask(problem):
        return problem.by_row(_sdpa(queries, keys, values, None, problem.rule, causal=count > 1))

    in_order = not (problem.layout.fixed or _shares_rows(problem)) and problem.ahead is None
    tile = max(16, TILE_ELEMENTS // (len(keys) * total * (1 if fused else queries.shape[1])))
    outputs = []
    for start in range(0, count, tile):
        rows = slice(start, min(start + tile, count))
        end = total - count + rows.stop if in_order else total  # later keys are hidden anyway
        mask = _mask(problem, rows, positions[:, :, :end])
        kernel = _sdpa if fused else _eager
        outputs.append(
            kernel(queries[:, :, rows], keys[:, :end], values[:, :end], mask, problem.rule)
        )
    return problem.by_row(torch.cat(outputs, dim=2))


def _padded_view(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Each context's kept entries, then its rows' tails: `[S * H, T, D]`, and `[S, H, T]`."""
    keys, values = (
        tail.unflatten(0, (problem.contexts, -1)).transpose(1, 2).flatten(2, 3)
        for tail in (problem.keys, problem.values)
    )
    positions = problem.layout.keys.reshape(problem.contexts, 1, -1).expand(keys.shape[:3])
    if problem.kept is not None:
        pairs = zip(problem.kept.padded(), (keys, values, positions), strict=True)
        keys, values, positions = (torch.cat(pair, dim=2) for pair in pairs)
    return keys.flatten(0, 1), values.flatten(0, 1), positions


def _shares_rows(problem: Problem) -> bool:
    return problem.contexts < len(problem.queries)


def _needs_no_mask(problem: Problem) -> bool:
    if problem.layout.padded or problem.windowed or problem.ahead is not None:
        return False
    if problem.allowed is not None:
        return False
    count = problem.queries.shape[3]
    if problem.kept is None:
        return count in (1, problem.keys.shape[2])  # SDPA's own causal mask is top-left
    return count == 1 and problem.kept.is_even and not _shares_rows(problem)


def _mask(problem: Problem, rows: slice, keys: Tensor) -> Tensor:
    """`[S * H, 1, queries, keys]`, True where a query may look."""
    queries = problem.layout.queries.reshape(problem.contexts, 1, -1)[:, :, rows]
    mask = problem.rule.visible(queries, keys)
    if _shares_rows(problem):
        owners = torch.arange(len(problem.queries) // problem.contexts, device=keys.device)
        asking = owners.repeat_interleave(problem.queries.shape[3])[rows, None]
        holding = owners.repeat_interleave(problem.keys.shape[2])
        mask = mask & F.pad(asking == holding, (keys.shape[2] - len(holding), 0), value=True)
    if problem.allowed is not None:
        asker = torch.arange(problem.layout.queries.numel(), device=keys.device)[rows]
        allowed = problem.allowed[asker // problem.queries.shape[3]].transpose(0, 1)
        mask = mask & F.pad(allowed, (0, keys.shape[2] - allowed.shape[2]), value=True)
    if problem.ahead is not None:
        ahead = F.pad(problem.ahead[:, None, rows], (0, keys.shape[2] - problem.ahead.shape[2]))
        mask = mask | (ahead & (keys[:, :, None] >= 0))
    # A padding query sees everything: its output is unused, and a row of no keys can give NaN.
    return (mask | (queries[..., None] < 0)).flatten(0, 1)[:, None]


def _sdpa(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    rule: Rule,
    causal: bool = False,
) -> Tensor:
    # Expanding copies nothing; `enable_gqa` with a mask would cost CUDA its fused kernels.
    keys, values = (x[:, None].expand(-1, queries.shape[1], -1, -1) for x in (keys, values))
    return F.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, is_causal=causal, scale=rule.scale
    )


def _eager(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: Rule) -> Tensor:
    weights = rule.weights(rule.logits(queries, keys).masked_fill(~mask, -torch.inf))
    return (weights.flatten(1, 2).to(values.dtype) @ values).unflatten(1, queries.shape[1:3])
