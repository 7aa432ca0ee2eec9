"""What a press costs a question in each layer and KV head: the attention lost, and the error.

One forward call feeds the question to the whole context and to each compressed one. After each
layer's attention, every row goes on with the whole context's output. So all rows ask with the same
queries, and a layer's error is its own, and not one that it has inherited from earlier layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.attention.inputs import AttentionInput
from kvcomp.attention.scores import ScoreInput, over_queries
from kvcomp.cache.dense import unpack
from kvcomp.engine.context import Context
from kvcomp.engine.forward import ForwardCall, RowInput
from kvcomp.engine.hooks import NewEntries
from kvcomp.engine.runtime import Runtime
from kvcomp.model.projections import joined_keys
from kvcomp.model.tokens import Tokens

_TOKENS_AT_ONCE = 8192  # of all the rows of a call


@dataclass(frozen=True)
class Diagnosis:
    """Each is `[layer][kv_head]`, with an empty list for a layer that has no attention."""

    # The share of the question's attention, without the press, that falls on what it evicts.
    evicted_attention: list[list[float]]
    # The norm of the change in the attention's output, over the norm of that output.
    attention_error: list[list[float]]


@torch.inference_mode()
def diagnose(
    runtime: Runtime, whole: Context, compressed: Sequence[Context], question: Tokens
) -> list[Diagnosis]:
    """For each compressed context. They are all of the same tokens as the `whole` one."""
    found, at_once = [], max(1, _TOKENS_AT_ONCE // len(question) - 1)
    with runtime.using_model():
        for start in range(0, len(compressed), at_once):
            call = _ComparingCall(runtime, [whole, *compressed[start : start + at_once]], question)
            call.run(runtime.parts.root.base_model)
            found += call.diagnoses()
    return found


class _ComparingCall(ForwardCall):
    """Its first row is the whole context."""

    def __init__(self, runtime: Runtime, contexts: Sequence[Context], question: Tokens) -> None:
        ids = question.plain_ids().tolist()
        states = contexts[0].recurrent_states  # after a chunked prefill, a press has changed them
        row_inputs = [
            RowInput(replace(x.new_row(), recurrent_states=states), ids, question) for x in contexts
        ]
        super().__init__(runtime.parts, runtime.backend, row_inputs)
        self._whole, *self._compressed = contexts
        self._measured: dict[int, Tensor] = {}  # by layer: [compressed contexts, 2, H]

    def attend_layer(self, new: NewEntries) -> tuple[Tensor, Any]:
        output, attended = super().attend_layer(new)  # [rows, Q, H, G, D]
        exact, others = output[:1].float(), output[1:].float()
        change, size = (torch.linalg.vector_norm(x, dim=(1, 3, 4)) for x in (others - exact, exact))
        errors = change / size.clamp(min=torch.finfo(size.dtype).tiny)
        by_row = attended.by_block
        slot, attention = by_row[0].layer, self._attention_by_position(by_row[0])
        evicted = [attention.masked_fill(_kept(x, slot), 0).sum(1) for x in self._compressed]
        self._measured[new.layer] = torch.stack([torch.stack(evicted), errors], dim=1)
        return output[:1].expand_as(output), attended

    def _attention_by_position(self, inputs: AttentionInput) -> Tensor:
        """`[H, context tokens]`: the mean over the question's tokens and a head's query heads."""
        length, (heads, count) = self._whole.length, inputs.tail_keys.shape[1:3]
        own = torch.arange(length, length + count, device=inputs.queries.device).expand(heads, -1)
        tail = inputs.tail_keys[0], inputs.tail_values[0], own
        layer = unpack(self._whole.stack.segments(inputs.layer), tail)
        queries, keys = inputs.queries[0], layer.keys
        if inputs.rule.latent is not None:
            queries, keys = inputs.rule.latent.absorbed(queries), joined_keys(keys, layer.values)
        asked = ScoreInput(queries, length, keys, layer.positions, inputs.rule)
        weights = over_queries(asked, None, peaks=False).mean(1) / count
        by_position = weights.new_zeros(heads, length + count)
        return by_position.scatter_add_(1, layer.positions.clamp(min=0), weights)[:, :length]

    def diagnoses(self) -> list[Diagnosis]:
        on_host = {layer: measured.cpu() for layer, measured in self._measured.items()}
        if not all(measured.isfinite().all() for measured in on_host.values()):
            raise ValueError(
                "The attention's output is not finite, so it cannot be compared. If the model "
                "overflows in float16, load it in bfloat16 or float32."
            )

        def by_layer(row: int, measure: int) -> list[list[float]]:
            layers = range(self.parts.depth)
            return [on_host[x][row, measure].tolist() if x in on_host else [] for x in layers]

        rows = range(len(self._compressed))
        return [Diagnosis(by_layer(row, 0), by_layer(row, 1)) for row in rows]


def _kept(context: Context, layer: int) -> Tensor:
    """`[H, context tokens]`: whether a head holds an entry at that position."""
    positions = unpack(context.stack.segments(layer)).positions
    kept = positions.new_zeros(len(positions), context.length + 1, dtype=torch.bool)
    return kept.scatter_(1, positions + 1, True)[:, 1:]  # the first column takes the empty slots
