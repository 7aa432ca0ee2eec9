"""DuoAttention's head scores: what the recall of pass keys loses when one head streams.

The authors train a gate for each head, against the squared change in the last hidden states.
This measures that loss to second order instead, for each head alone. If J carries a head's change
d to the last hidden states and r is Gaussian, the mean of (r·Jd)² is |Jd|², and one backward pass
gives rJ for all heads at once.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp import ContextView, LayerView
from presses._weights import Weights
from presses.calibration.job import Job
from presses.calibration.samples import Sample
from presses.duo_attention import DuoAttentionPress, window_of

_DOORS = ("red", "green", "blue", "white")  # each has a pass key, and a backward pass
_STATEMENT = " The pass key of the {} door is {}. "
_QUESTION, _ANSWER = "\n\nWhat is the pass key of the {} door?", "The pass key of the {} door is"


def fit_duo_attention(press: DuoAttentionPress, job: Job) -> Weights:
    sink, recent = window_of(press, {})
    losses = []

    def ask(keys: list[str], context: ContextView) -> None:
        for door, key in zip(_DOORS, keys, strict=True):
            answer = context.encode(f" {key}")
            lead = [context.encode(_QUESTION.format(door)), context.suffix_ids]
            ids = torch.cat([*lead, context.encode(_ANSWER.format(door)), answer[:-1]])
            probe = torch.randn(len(answer), job.shape.width, generator=job.generator)
            losses.append(job.stacked(streaming_effects(context, ids, probe, sink, recent)) ** 2)

    for sample in job.each_sample():
        digits = torch.randint(10**5, 10**6, (len(_DOORS),), generator=job.generator)
        keys = list(map(str, digits.tolist()))
        job.watch(_with_keys(job, sample, keys, sink, recent), on_context=partial(ask, keys))
    scores = torch.stack(losses).mean(0)
    scores /= scores.max().clamp(min=1e-30)
    return Weights({"head_scores": scores}, {"sink_size": sink, "recent_size": recent})


def streaming_effects(
    context: ContextView, ids: Tensor, probe: Tensor, sink: int, recent: int
) -> dict[int, Tensor]:
    """By layer, `[H]`: to first order, how each head's streaming moves the last states along
    `probe`, which is `[last tokens, width]`.
    """
    changes = {}

    def observe(layer: LayerView) -> None:
        at, start = layer.positions, layer.seen - layer.new_tokens - recent
        change = _outputs(layer.keep((at < sink) | (at >= start))) - _outputs(layer)
        changes[layer.index] = change, layer.output_projection

    def objective(states: Tensor) -> Tensor:
        last = F.rms_norm(states[-len(probe) :].float(), probe.shape[1:])
        return (last * probe.to(last.device)).sum()

    gradients = context.replay(ids, observe, objective)
    return {
        index: (gradients[index].float() @ projection.float().mT * change).sum((1, 2, 3))
        for index, (change, projection) in changes.items()
    }


def _outputs(layer: LayerView) -> Tensor:
    """`[H, G, Q, D]`."""
    return torch.cat([x @ layer.values[:, None].float() for x in layer.attention_weights()], dim=2)


def _with_keys(job: Job, sample: Sample, keys: list[str], sink: int, recent: int) -> Any:
    """The sample with the pass keys placed where a streaming head cannot see them."""
    content, hidden = sample.content, sample.tokens - sink - recent
    places = sorted(sink + x for x in job.choose(len(keys), hidden).tolist())
    segments, done = [], 0
    for place, door, key in zip(places, _DOORS, keys, strict=True):
        if isinstance(content, str):  # from tokens to characters, and back to a space if near
            place = place * len(content) // sample.tokens
            space = content.rfind(" ", max(done, place - 20), place)
            place = place if space < 0 else space
        segments += [content[done:place], _STATEMENT.format(door, key)]
        done = place
    segments.append(content[done:])
    return (
        "".join(map(str, segments)) if isinstance(content, str) else [x for x in segments if len(x)]
    )
