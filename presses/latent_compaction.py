"""Latent Compaction (arXiv 2610.20582).

1. Choose. *Preservers* are KVzip+'s choices. Each head's *learned* entries start as *anchors*,
   which draw the most attention, and as *diversifiers*, whose keys are far from all chosen ones.
2. Train the learned entries alone, so that each head's attention to the context keeps its output
   and its log-sum: the logarithm of its softmax's denominator.
3. Train all entries through the whole model, as Cartridges does.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView, check_count
from presses._across_layers import has_work, total_quota
from presses._arguments import check_range
from presses._distillation import DistillingPress, Lesson, in_batches
from presses._maths import beside, tiles
from presses.kvzip import KVzipPress

_SLOTS_FOR_A_LEARNED, _LEARNED_FOR_AN_ANCHOR = 4, 4
_QUERIES, _QUERIES_IN_A_STEP = 4096, 128  # tokens, each with a query in every head
_HIDDEN = -1e4  # the logit of what a query cannot see. It is finite, as a query may see nothing.
_TINY = 1e-6


@dataclass
class LatentCompactionPress(DistillingPress):
    """Keep KVzip+'s choices and a few more entries, and train them to act as the whole cache does.

    The model writes the questions and the answers itself. A quarter of the entries first learn to
    match each layer's attention, and then all learn to match the model's predictions.

    Args:
        answers: The number of questions that the model asks about the context, and answers.
        steps: The number of training steps through the whole model.
        batch_size: The number of answers in such a step.
        learning_rate: That of Adam in such a step.
        seed: The seed for the questions and the batches.
        layer_steps: The number of training steps on each layer's attention.
        layer_learning_rate: That of Adam in those steps.
        greedy_weight: The weight of the likeliest token's cross-entropy, beside the KL.
        protect_prefix: Whether every head keeps the chat template's opening, and not only 4 sinks.
    """

    _: KW_ONLY
    layer_steps: int = 1000
    layer_learning_rate: float = 3e-3
    greedy_weight: float = 1.0
    protect_prefix: bool = False
    differs_from_paper = "the model's own questions"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("layer_steps", self.layer_steps)
        check_range("layer_learning_rate", self.layer_learning_rate, 0)
        check_range("greedy_weight", self.greedy_weight, 0)

    @torch.no_grad()
    def finish(self, context: ContextView) -> None:
        if not has_work(self, context):
            return
        lessons = self._lessons(context)
        starts = self._matched(context, self._drafts(context, lessons))
        options = {"trains_bias": True, "trains_first_token": True}
        self._distil(context, lessons, starts, **options, greedy_weight=self.greedy_weight)

    def _drafts(self, context: ContextView, lessons: Sequence[Lesson]) -> dict[int, "_Draft"]:
        layers = context.layers
        held = [_unprotected(layer).amin() for layer in layers.values()]
        fewest = torch.stack([x.to(held[0].device) for x in held]).tolist()
        learned = {
            index: min(self.quota(layer) // _SLOTS_FOR_A_LEARNED, most)
            for (index, layer), most in zip(layers.items(), fewest, strict=True)
        }
        preservers, queries = self._preservers(context, learned), _queries(context, lessons)
        return {i: _Draft(x, preservers[i], learned[i], queries.pop(i)) for i, x in layers.items()}

    def _preservers(self, context: ContextView, learned: Mapping[int, int]) -> dict[int, Tensor]:
        """Masks `[H, T]`. All heads compete, and each leaves room for its learned entries."""
        kvzip = KVzipPress(kvzip_plus_normalization=True, protect_prefix=self.protect_prefix)
        scores, sinks, layers = kvzip.scores(context), kvzip.priorities(context), context.layers
        allowed = {
            i: x.top(x.rank(scores[i], sinks[i]), _unprotected(x) - learned[i])
            for i, x in layers.items()
        }
        ranks = context.rank(scores, {i: allowed[i] * (sinks[i] + 1) for i in layers})
        count = total_quota(self, list(layers.values()))
        count -= sum(learned[index] * len(layer.keys) for index, layer in layers.items())
        least = sum(rank.numel() for rank in ranks.values()) - count
        return {index: allowed[index] & (rank >= least) for index, rank in ranks.items()}

    def _matched(
        self, context: ContextView, drafts: Mapping[int, "_Draft"]
    ) -> dict[int, LayerView]:
        """Each layer's kept entries. Layers of one shape and device are trained together."""
        groups = defaultdict(list)
        for draft in drafts.values():
            if draft.slots.numel():
                shapes = tuple(x.shape for x in (*draft.learned, *draft.targets))
                groups[draft.slots.device, shapes].append(draft)
        for group in groups.values():
            with context.training():
                self._train_together(group)
        return {index: draft.result() for index, draft in drafts.items()}

    def _train_together(self, drafts: Sequence["_Draft"]) -> None:
        """A layer's loss reads only its own entries, and its gradient is clipped by itself."""
        layer, draws = drafts[0].layer, torch.Generator().manual_seed(self.seed)
        learned = _Learned(*map(torch.cat, zip(*(x.learned for x in drafts), strict=True)))
        targets = _Targets(*map(torch.cat, zip(*(x.targets for x in drafts), strict=True)))
        # `layer.logits` has the first layer's scale, and a model may scale each layer otherwise.
        for draft, queries in zip(drafts, targets.queries.chunk(len(drafts)), strict=True):
            queries *= draft.layer.scale / layer.scale
        parameters = [x.requires_grad_() for x in (learned.keys, learned.values, learned.bias)]
        optimiser = torch.optim.Adam(parameters, self.layer_learning_rate)
        for _ in range(self.layer_steps):
            order = torch.randperm(targets.queries.shape[2], generator=draws, device="cpu")
            rows = beside(layer, order[:_QUERIES_IN_A_STEP])
            errors = _errors(layer, learned, _Targets(*(x.index_select(2, rows) for x in targets)))
            gradients = torch.autograd.grad(errors.mean() * len(drafts), parameters)
            by_layer = [x.reshape(len(drafts), -1) for x in gradients]
            norms = torch.cat(by_layer, dim=1).norm(dim=1, keepdim=True)
            for parameter, gradient in zip(parameters, by_layer, strict=True):
                parameter.grad = (gradient / norms.clamp(min=1)).view_as(parameter)
            optimiser.step()
        for draft, *own in zip(drafts, *(x.chunk(len(drafts)) for x in learned), strict=True):
            draft.learned = _Learned(*(x.detach() for x in own))


def _unprotected(layer: LayerView) -> Tensor:
    """`[H]`: how many entries each head has to choose among."""
    return (layer.positions >= 0).sum(1) - layer.protected_count


class _Queries(NamedTuple):
    queries: Tensor  # [H, G, N, D]
    oldest: Tensor  # [N]: the first position that each sees


class _Learned(NamedTuple):
    """A layer's learned entries, `[H, S, ...]`, in float32."""

    keys: Tensor
    values: Tensor
    bias: Tensor
    positions: Tensor


class _Targets(NamedTuple):
    """Each field is `[H, G or 1, N, ...]`. Attention here is to the context alone."""

    queries: Tensor
    oldest: Tensor
    outputs: Tensor
    log_sums: Tensor
    preserved_outputs: Tensor  # under a softmax over the preservers alone
    preserved_log_sums: Tensor
    output_weights: Tensor  # of a squared error: 1 over the variance, or 0 if no entry is seen
    log_sum_weights: Tensor


class _Draft:
    """One layer's chosen entries, and what its learned ones are to match."""

    def __init__(self, layer: LayerView, preservers: Tensor, count: int, asked: _Queries) -> None:
        outputs, log_sums, attention = _attend(layer, asked)
        anchors = math.ceil(count / _LEARNED_FOR_AN_ANCHOR)
        chosen = preservers | layer.top(layer.rank(attention, ~preservers), anchors)
        spread = _spread(layer, chosen | layer.protected, count - anchors)
        self.layer, self._keep_mask = layer, spread & ~layer.protected
        is_learned = self._keep_mask & ~preservers
        self.slots = (~is_learned).argsort(dim=1, stable=True)[:, :count]

        place = torch.arange(len(layer.keys), device=layer.keys.device)[:, None], self.slots
        keys, values, bias = (x[place].float() for x in (layer.keys, layer.values, layer.bias))
        self.learned = _Learned(keys, values, bias, layer.positions[place])
        oldest = asked.oldest[:, None].expand(len(layer.keys), 1, -1, 1)
        sees = oldest <= layer.positions.where(spread, -1).amax(1).view(-1, 1, 1, 1)
        self.targets = _Targets(
            asked.queries,
            oldest,
            outputs,
            log_sums,
            *_attend(layer.keep(preservers), asked)[:2],
            *(sees / (_variance(x, sees) + _TINY) for x in (outputs, log_sums)),
        )

    def result(self) -> LayerView:
        layer, slots, (keys, values, bias, _) = self.layer, self.slots, self.learned
        keys, values = (
            old.scatter(1, slots[..., None].expand_as(new), new.to(old))
            for old, new in ((layer.keys, keys), (layer.values, values))
        )
        bias = layer.bias.float().scatter(1, slots, bias)
        return layer.edit(keys, values, bias).keep(self._keep_mask)


def _queries(context: ContextView, lessons: Sequence[Lesson]) -> dict[int, _Queries]:
    """By layer, those of tokens at even intervals in all the lessons."""
    total = sum(len(lesson.ids) for lesson in lessons)
    count = min(_QUERIES, total)
    rows, parts = torch.arange(count, device="cpu") * total // count, defaultdict(list)
    for batch in in_batches(len(lessons)):
        passes = [lesson.ids for lesson in lessons[batch]]
        tokens = sum(map(len, passes))
        for index, found in context.queries(passes).items():
            own = beside(context.layers[index], rows[rows < tokens])
            parts[index].append(_Queries(found.queries[:, :, own], found.oldest[own]))
        rows = rows[rows >= tokens] - tokens
    return {
        index: _Queries(torch.cat([x.queries for x in own], 2), torch.cat([x.oldest for x in own]))
        for index, own in parts.items()
    }


def _attend(layer: LayerView, asked: _Queries) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the log-sums, and each entry's sum of attention weights `[H, T]`."""
    keys, values, bias = layer.keys.float(), layer.values.float()[:, None], layer.bias
    outputs, log_sums, attention = [], [], torch.zeros_like(keys[..., 0])
    width = asked.queries.shape[1] * layer.positions.numel()
    for rows in tiles(len(asked.oldest), width, keys.device):
        logits = layer.logits(asked.queries[:, :, rows], keys).float() + bias[:, None, None]
        hidden = layer.positions[:, None, None] < asked.oldest[rows, None]
        weights = logits.masked_fill_(hidden, _HIDDEN).softmax(3).masked_fill_(hidden, 0)
        outputs.append(weights @ values)
        log_sums.append(logits.logsumexp(3, keepdim=True))
        attention += weights.sum((1, 2))
    return torch.cat(outputs, dim=2), torch.cat(log_sums, dim=2), attention


def _spread(layer: LayerView, chosen: Tensor, count: int) -> Tensor:
    """The mask `chosen`, and `count` more in each head: each the key farthest from all so far."""
    if not count:
        return chosen
    keys = layer.keys.float()
    keys = keys - keys.mean(1, keepdim=True)  # so that a shared offset costs no precision
    squares = keys.square().sum(2)

    def squared_distances(others: Tensor, their_squares: Tensor) -> Tensor:
        return torch.baddbmm(squares[..., None] + their_squares[:, None], keys, others.mT, alpha=-2)

    nearest = torch.full_like(squares, torch.inf).masked_fill_(layer.positions < 0, -torch.inf)
    for rows in tiles(keys.shape[1], squares.numel(), keys.device):
        own = squares[:, rows].where(chosen[:, rows], torch.inf)
        nearest = nearest.minimum(squared_distances(keys[:, rows], own).amin(2))
    for _ in range(count):
        slot = nearest.masked_fill(chosen, -torch.inf).argmax(1, keepdim=True)
        chosen = chosen.scatter(1, slot, True)
        key = keys.take_along_dim(slot[..., None], dim=1)
        nearest = nearest.minimum(squared_distances(key, squares.gather(1, slot))[..., 0])
    return chosen


def _variance(numbers: Tensor, counted: Tensor) -> Tensor:
    """`[H, 1, 1, 1]`: over a head's `counted` queries, as a mean over the channels."""
    shares = counted / (counted.sum(2, keepdim=True).clamp(min=1) * numbers.shape[1])
    deviations = numbers - (shares * numbers).sum((1, 2), keepdim=True)
    return (shares * deviations.square()).sum((1, 2), keepdim=True).mean(3, keepdim=True)


def _errors(layer: LayerView, learned: _Learned, targets: _Targets) -> Tensor:
    """`[H, G, N, 1]`: the standardised squared errors of the output and the log-sum, added."""
    logits = layer.logits(targets.queries, learned.keys).float() + learned.bias[:, None, None]
    logits = logits.masked_fill(learned.positions[:, None, None] < targets.oldest, _HIDDEN)
    log_sums = torch.cat([logits, targets.preserved_log_sums], dim=3).logsumexp(3, keepdim=True)
    weights = (logits - log_sums).exp()
    outputs = (weights.flatten(1, 2) @ learned.values).view_as(targets.outputs)
    outputs = outputs + (targets.preserved_log_sums - log_sums).exp() * targets.preserved_outputs
    output_errors = (outputs - targets.outputs).square().mean(3, keepdim=True)
    log_sum_errors = (log_sums - targets.log_sums).square()
    return targets.output_weights * output_errors + targets.log_sum_weights * log_sum_errors
