"""KVCompose (arXiv 2509.05165)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kvcomp import ContextView, LayerView, SizedPress, check_count, kept_count, shared
from presses._across_layers import has_work
from presses._maths import mean_over_heads

_REDUCERS: dict[str, Any] = {"max": torch.amax, "mean": torch.mean}


@dataclass(init=False)
class KVComposePress(SizedPress):
    """Replay the context, and share one budget among the layers by their attention.

    Args:
        structured: Whether all heads of a layer keep equally many tokens.
        agg_task: How attention is pooled over the replayed queries: `"max"` or `"mean"`.
        agg_group: The same, over the query heads of a KV head.
        agg_head: The same, over a layer's heads, when structured layers compete for the budget.
        add_v_norm: Whether each score is multiplied by the norm of the token's value.
        add_mean_across_heads: Whether a token's mean score over all heads is added to its score.
        keep_token_lower_bound: The fewest tokens that a head keeps. It always keeps one.
        task_prompts: Texts to replay in place of the context.
        longest_first_layer: Whether no structured layer may keep more than the first layer.
    """

    structured: bool = True
    agg_task: str = "max"
    agg_group: str = "mean"
    agg_head: str = "mean"
    add_v_norm: bool = False
    add_mean_across_heads: bool = True
    keep_token_lower_bound: int = 0
    task_prompts: Sequence[str] = ()
    longest_first_layer: bool = True
    prefill_only = True

    def __init__(
        self,
        structured: bool = True,
        compression_ratio: float = 0.0,
        agg_task: str = "max",
        agg_group: str = "mean",
        agg_head: str = "mean",
        add_v_norm: bool = False,
        add_mean_across_heads: bool = True,
        keep_token_lower_bound: int = 0,
        *,
        budget: int | None = None,
        task_prompts: Sequence[str] = (),
        longest_first_layer: bool = True,
    ) -> None:
        super().__init__(compression_ratio, budget=budget)
        if not isinstance(structured, bool):
            raise TypeError(
                f"structured, the first argument, is True or False; got {structured!r}."
            )
        if not {agg_task, agg_group, agg_head} <= _REDUCERS.keys():
            raise ValueError(
                f"Aggregators are 'max' or 'mean'; got {agg_task, agg_group, agg_head}."
            )
        if isinstance(task_prompts, str) or not all(task_prompts):
            raise TypeError("task_prompts must be a list of texts, none of them empty.")
        check_count("keep_token_lower_bound", keep_token_lower_bound)
        self.structured, self.longest_first_layer = structured, longest_first_layer
        self.agg_task, self.agg_group, self.agg_head = agg_task, agg_group, agg_head
        self.add_v_norm, self.add_mean_across_heads = add_v_norm, add_mean_across_heads
        self.keep_token_lower_bound, self.task_prompts = keep_token_lower_bound, tuple(task_prompts)

    def compress(self, layer: LayerView) -> LayerView:
        return layer

    @torch.no_grad()  # it only chooses
    def finish(self, context: ContextView) -> None:
        if not has_work(self, context):
            return
        layers, scores, least = context.layers, self.scores(context), self.keep_token_lower_bound
        ranks = {index: layer.rank(scores[index]) for index, layer in layers.items()}
        if self.structured:
            for index, count in self._counts(layers, scores).items():
                layers[index] = layers[index].keep_top(ranks[index], max(1, least, count))
        else:
            sure = {
                index: layer.top(ranks[index], max(1, least)) for index, layer in layers.items()
            }
            total = self._share([len(x.keys) for x in layers.values()], next(iter(layers.values())))
            context.keep_top(context.rank(scores, sure), total)

    @shared
    def scores(self, context: ContextView) -> dict[int, Tensor]:
        layers, parts = context.layers, {index: list[Tensor]() for index in context.layers}
        over_replays = torch.amax if self.agg_task == "max" else torch.sum

        def observe(view: LayerView) -> None:
            found = view.attention_peaks() if self.agg_task == "max" else view.attention_sums()
            parts[view.index].append(found[..., : layers[view.index].keys.shape[1]])
            parts[view.index] = [over_replays(torch.stack(parts[view.index]), 0)]

        replays = [context.encode(text) for text in self.task_prompts] or [context.token_ids]
        for replay in replays:
            context.replay(replay, observe)
        queries, scores = 1 if self.agg_task == "max" else sum(map(len, replays)), {}
        for index, layer in layers.items():
            own = _REDUCERS[self.agg_group](parts[index][0] / queries, 1)
            if self.add_v_norm:
                own = own * layer.values.float().norm(dim=-1)
            if self.add_mean_across_heads:
                own = own + mean_over_heads(own, layer)
            scores[index] = own.masked_fill(layer.positions < 0, 0)
        return scores

    def _counts(self, layers: dict[int, LayerView], scores: dict[int, Tensor]) -> dict[int, int]:
        """Heads pool their best, second best and so on; the layers compete with those."""
        pooled = []
        for index, layer in layers.items():
            own = scores[index].masked_fill(layer.protected, -torch.inf)
            own = own.sort(descending=True).values[:, : own.shape[1] - layer.protected_count]
            pooled.append(_REDUCERS[self.agg_head](own, 0).cpu())
        table = pad_sequence(pooled, batch_first=True, padding_value=-1.0)
        if self.longest_first_layer:
            table[0, : len(pooled[0])] = table.amax(0)[: len(pooled[0])]
        table[:, : self.keep_token_lower_bound] = torch.inf
        total = self._share([1] * len(layers), next(iter(layers.values())))
        best = table.flatten().argsort(descending=True, stable=True)[:total]
        return dict(
            zip(
                layers,
                (best // table.shape[1]).bincount(minlength=len(layers)).tolist(),
                strict=True,
            )
        )

    def _share(self, heads: list[int], layer: LayerView) -> int:
        if self.budget is not None:
            return sum(heads) * self.quota(layer)
        return max(sum(heads), kept_count(sum(heads) * layer.length, self.compression_ratio))
