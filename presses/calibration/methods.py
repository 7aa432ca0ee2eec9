"""How each method's weights are fitted: a `fit_...(press, job)` for each, which `run.py` lists.

QFilter, the query statistics and TriAttention need only the model's queries. DuoAttention measures
the recall of pass keys. LU-KV, KVzap and FastKVzip learn from what the model looks at while it
repeats a sample.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from kvcomp import ContextView, LayerView
from presses import fast_kvzip, kvzap
from presses._maths import projected_norms
from presses._weights import Weights
from presses.calibration.job import Job, Sample
from presses.duo_attention import DuoAttentionPress, window_of
from presses.expected_attention_stats import ExpectedAttentionStatsPress
from presses.kvzip import REPEAT, kvzip_plus_score, kvzip_score
from presses.lukv import RATIOS, LUKVPress, ranks_of, settings_of
from presses.qfilter import QFilterPress
from presses.tri_attention import TriAttentionPress, magnitudes, rope_frequencies

_QFILTER_QUERIES = 3000
_DOORS = ("red", "green", "blue", "white")  # each has a pass key, and a backward pass
_STATEMENT = " The pass key of the {} door is {}. "
_QUESTION, _ANSWER = "\n\nWhat is the pass key of the {} door?", "The pass key of the {} door is"
_Measure = Callable[[LayerView], Tensor]
_TOKENS_PER_SAMPLE = 500
_MLP_WIDTH, _MLP_BATCH, _MLP_EPOCHS = 512, 512, 15
_GATE_BATCH, _GATE_STEPS = 1000, 5000
_Parameters = dict[str, Tensor]


def fit_qfilter(press: QFilterPress, job: Job) -> Weights:
    """Minus the group's mean of each query head's main direction, after RoPE."""
    seen: dict[int, list[Tensor]] = defaultdict(list)

    def collect(layer: LayerView) -> None:
        rows = job.choose(math.ceil(_QFILTER_QUERIES / len(job.samples)), layer.seen)
        seen[layer.index].append(layer.queries[:, :, rows].cpu())

    for sample in job.each_sample():
        job.watch(sample.content, collect, chat=False)
    filters = {}
    for index, parts in seen.items():
        queries = torch.cat(parts, dim=2).double()
        main = torch.linalg.eigh(queries.mT @ queries).eigenvectors[..., -1:]
        votes = (queries @ main).sign().sum(2)
        filters[index] = -(main[..., 0] * torch.where(votes < 0, -1, 1)).mean(1)
    return Weights({"q_filters": job.stacked(filters)})


def fit_query_statistics(press: ExpectedAttentionStatsPress, job: Job) -> Weights:
    """The mean and covariance of each query head before RoPE, without the sinks' queries."""
    totals: dict[int, list[Any]] = defaultdict(lambda: [0, 0, 0])

    def collect(layer: LayerView) -> None:
        queries = layer.queries_before_rope[:, :, press.n_sink :].flatten(0, 1).cpu().double()
        moments = queries.shape[1], queries.sum(1), queries.mT @ queries
        totals[layer.index] = [a + b for a, b in zip(totals[layer.index], moments, strict=True)]

    for sample in job.each_sample():
        job.watch(sample.content, collect, chat=False)
    layers = {}
    for index, (count, total, products) in totals.items():
        mean = total / count
        covariance = (products - total[..., None] * mean[:, None]) / (count - 1)
        layers[index] = {"query_mean": mean, "query_cov": covariance}
    return Weights(job.tables(layers), {"n_sink": press.n_sink})


def fit_tri_attention(press: TriAttentionPress, job: Job) -> Weights:
    """Each query head's mean before RoPE, and its mean magnitude at each of RoPE's frequencies."""
    sums: dict[int, Any] = defaultdict(int)
    counts: dict[int, int] = defaultdict(int)

    def collect(layer: LayerView) -> None:
        queries = layer.queries_before_rope.flatten(0, 1).float()
        both = torch.stack([queries, magnitudes(queries, rope_frequencies(layer).pairs)])
        sums[layer.index] += both.cpu().double().sum(2)
        counts[layer.index] += queries.shape[1]

    for sample in job.each_sample():
        job.watch(sample.content, collect, chat=False)
    means = job.stacked({index: total / counts[index] for index, total in sums.items()})
    return Weights({"query_mean": means[:, 0].clone(), "query_magnitude": means[:, 1].clone()})


def fit_duo_attention(press: DuoAttentionPress, job: Job) -> Weights:
    """What the recall of pass keys loses when one head streams.

    The authors train a gate for each head, against the squared change in the last hidden states.
    This measures that loss to second order instead, for each head alone. If J carries a head's
    change d to the last hidden states and r is Gaussian, the mean of (r·Jd)² is |Jd|², and one
    backward pass gives rJ for all heads at once.
    """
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


def _contribution(layer: LayerView) -> Tensor:
    return (layer.attention_peaks() * projected_norms(layer, order=2)).amax(1)


def _repeat(context: ContextView, sample: Sample, measure: _Measure) -> dict[int, Tensor]:
    """By layer, `[H, tokens]` on the CPU. It is NaN for a token that a sliding window has left."""
    inputs = torch.cat([context.encode(REPEAT), context.suffix_ids])
    if isinstance(sample.content, str):
        inputs = torch.cat([inputs, context.token_ids[context.prefix_length :]])
    else:
        embed = context.model.get_input_embeddings()
        inputs = embed(inputs.to(context.model.device))
        inputs = torch.cat([inputs, sample.content.to(inputs)])
    tables = {}

    def observe(layer: LayerView) -> None:
        table = torch.full((len(layer.keys), layer.seen), torch.nan)
        table.scatter_(1, layer.positions.cpu(), measure(layer).cpu())
        tables[layer.index] = table[:, : layer.seen - layer.new_tokens]

    context.replay(inputs, observe)
    return tables


def fit_lukv(press: LUKVPress, job: Job) -> Weights:
    """At each ratio, the slots go to the heads where they add the most utility.

    A token's utility is its largest contribution while the model repeats the sample.
    """
    orders, tables = {}, []

    def rank(layer: LayerView) -> None:
        orders[layer.index] = ranks_of(press, layer).argsort(dim=1, descending=True).cpu()

    def share_out(sample: Sample, context: ContextView) -> None:
        utilities = _repeat(context, sample, _contribution)
        ordered = {i: x.nan_to_num(0).gather(1, orders[i]) for i, x in utilities.items()}
        tables.append(job.stacked(removed_shares(ordered, max(1, press.sink + press.window))))

    for sample in job.each_sample():
        job.watch(sample.content, rank, partial(share_out, sample), scorer=press.press)
    return Weights({"removed": torch.stack(tables).mean(0).transpose(0, 1)}, settings_of(press))


def removed_shares(utilities: Mapping[int, Tensor], protected: int) -> dict[int, Tensor]:
    """By layer, `[ratios, H]` from utilities `[H, T]` that are in the order of keeping."""
    rows = torch.cat(list(utilities.values())).double()
    heads, tokens = rows.shape
    gains = torch.full_like(rows, torch.inf)
    gains[:, protected:] = rows.new_tensor([concave(x) for x in rows[:, protected:].tolist()])
    # Slot by slot, so that a tie is shared among the heads.
    owners = gains.T.flatten().argsort(descending=True, stable=True) % heads
    counts = [round(rows.numel() * (1 - (row + 1) / 100)) for row in range(RATIOS)]
    kept = torch.stack([owners[:count].bincount(minlength=heads) for count in counts])
    return dict(zip(utilities, (1 - kept / tokens).chunk(len(utilities), dim=1), strict=True))


def concave(gains: Sequence[float]) -> list[float]:
    """The slopes of the least concave curve above the gains' running total."""
    runs: list[tuple[float, int]] = []
    for total in gains:
        count = 1
        while runs and runs[-1][0] / runs[-1][1] < total / count:
            earlier, more = runs.pop()
            total, count = total + earlier, count + more
        runs.append((total, count))
    return [total / count for total, count in runs for _ in range(count)]


def fit_kvzap(press: kvzap.KVzapPress, job: Job) -> Weights:
    """Tell the logarithm of a token's KVzip+ score from its hidden state."""
    fit = _ridge if press.model_type == "linear" else partial(_mlp, job)
    layers = {
        index: fit(inputs, scores.clamp(min=1e-30).log())
        for index, inputs, scores in _examples(job, kvzip_plus_score)
    }
    return Weights(job.tables(layers))


def fit_fast_kvzip(press: fast_kvzip.FastKVzipPress, job: Job) -> Weights:
    """Tell a token's KVzip score from its hidden state."""
    layers = {index: _gate(job, inputs, y) for index, inputs, y in _examples(job, kvzip_score)}
    return Weights(job.tables(layers))


def _examples(job: Job, measure: _Measure) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each layer's hidden states `[N, width]` and scores `[N, H]`. They wait on the CPU."""
    states, devices, pairs = {}, {}, defaultdict(list)

    def note(layer: LayerView) -> None:
        states[layer.index], devices[layer.index] = layer.hidden_states.cpu(), layer.keys.device

    def score(sample: Sample, context: ContextView) -> None:
        for index, table in _repeat(context, sample, measure).items():
            rows = (~table[0].isnan()).nonzero()[:, 0]
            rows = rows[rows >= context.prefix_length]
            rows = rows[job.choose(_TOKENS_PER_SAMPLE, len(rows))]
            pairs[index].append((states[index][rows], table.T[rows]))

    for sample in job.each_sample():
        job.watch(sample.content, note, partial(score, sample))
    for index in tqdm(list(pairs), "Fitting", unit="layer", disable=None, leave=False):
        inputs, scores = (torch.cat(x) for x in zip(*pairs.pop(index), strict=True))
        yield index, inputs.to(devices[index]).float(), scores.to(devices[index])


def _ridge(inputs: Tensor, targets: Tensor) -> _Parameters:
    """With a penalty of 1, and none on the intercept."""
    inputs, targets = inputs.cpu().double(), targets.cpu().double()
    centred = inputs - inputs.mean(0)
    weight = torch.linalg.solve(
        centred.T @ centred + torch.eye(inputs.shape[1]), centred.T @ targets
    )
    return {"output.weight": weight.T, "output.bias": targets.mean(0) - inputs.mean(0) @ weight}


def _mlp(job: Job, inputs: Tensor, targets: Tensor) -> _Parameters:
    steps = job.steps or _MLP_EPOCHS * math.ceil(len(inputs) / _MLP_BATCH)
    start = {
        "hidden.weight": _uniform(job, _MLP_WIDTH, inputs.shape[1]),
        "hidden.bias": torch.zeros(_MLP_WIDTH),
        "output.weight": _uniform(job, targets.shape[1], _MLP_WIDTH),
        "output.bias": targets.mean(0),  # a short run cannot travel that far
    }
    return _descend(
        {name: x.to(inputs.device) for name, x in start.items()},
        lambda maps, rows: F.mse_loss(kvzap.predict(maps, inputs[rows]), targets[rows]),
        torch.optim.AdamW,
        [5e-3 * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)],
        lambda: job.choose(_MLP_BATCH, len(inputs)),
    )


def _gate(job: Job, inputs: Tensor, targets: Tensor) -> _Parameters:
    steps, sizes = job.steps or _GATE_STEPS, fast_kvzip.gate_sizes(job.shape)
    start = {name: torch.zeros(size) for name, size in sizes.items()}
    start |= {name: _uniform(job, *sizes[name]) for name in ("q_proj.weight", "k_proj.weight")}
    start |= {name: torch.ones(sizes[name]) for name in ("q_norm.weight", "k_norm.weight")}
    start["k_base"] = _uniform(job, *sizes["k_base"])

    def loss(gate: _Parameters, rows: Tensor) -> Tensor:
        predicted = fast_kvzip.predict(gate, inputs[rows]).clamp(max=1)
        return F.binary_cross_entropy(predicted, targets[rows].clamp(max=1))

    def rate(step: int) -> float:
        halvings = (step >= steps / 2) + (step >= steps * 3 / 4)
        return 0.2 * min(1, (step + 1) / (steps / 20)) / 2**halvings

    return _descend(
        {name: x.to(inputs.device) for name, x in start.items()},
        loss,
        partial(torch.optim.SGD, momentum=0.9),
        list(map(rate, range(steps))),
        lambda: job.choose(_GATE_BATCH, len(inputs)),
    )


@torch.enable_grad()
def _descend(
    start: Mapping[str, Tensor],
    loss: Callable[[_Parameters, Tensor], Tensor],
    optimiser_of: Callable[[list[Tensor]], torch.optim.Optimizer],
    rates: list[float],
    batch: Callable[[], Tensor],
) -> _Parameters:
    """One step at each learning rate, with the gradient's norm clipped at 1."""
    parameters = {name: x.clone().requires_grad_() for name, x in start.items()}
    optimiser = optimiser_of(list(parameters.values()))
    for rate in rates:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        loss(parameters, batch()).backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimiser.step()
    return {name: x.detach().cpu() for name, x in parameters.items()}


def _uniform(job: Job, *size: int) -> Tensor:
    """As a linear layer starts, but from the job's own stream."""
    return (2 * torch.rand(size, generator=job.generator) - 1) / size[-1] ** 0.5
