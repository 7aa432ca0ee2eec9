"""The methods that learn to tell a token's worth from its hidden state."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from kvcomp import ContextView, LayerView
from presses import fast_kvzip, kvzap
from presses._weights import Weights
from presses.calibration.job import Job
from presses.calibration.repetition import Measure, repeat
from presses.calibration.samples import Sample
from presses.kvzip import kvzip_plus_score, kvzip_score

_TOKENS_PER_SAMPLE = 500
_MLP_WIDTH, _MLP_BATCH, _MLP_EPOCHS = 512, 512, 15
_GATE_BATCH, _GATE_STEPS = 1000, 5000
Parameters = dict[str, Tensor]


def fit_kvzap(press: kvzap.KVzapPress, job: Job) -> Weights:
    fit = _ridge if press.model_type == "linear" else partial(_mlp, job)
    layers = {
        index: fit(inputs, scores.clamp(min=1e-30).log())
        for index, inputs, scores in _examples(job, kvzip_plus_score)
    }
    return Weights(job.tables(layers))


def fit_fast_kvzip(press: fast_kvzip.FastKVzipPress, job: Job) -> Weights:
    layers = {index: _gate(job, inputs, y) for index, inputs, y in _examples(job, kvzip_score)}
    return Weights(job.tables(layers))


def _examples(job: Job, measure: Measure) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each layer's hidden states `[N, width]` and scores `[N, H]`. They wait on the CPU."""
    states, devices, pairs = {}, {}, defaultdict(list)

    def note(layer: LayerView) -> None:
        states[layer.index], devices[layer.index] = layer.hidden_states.cpu(), layer.keys.device

    def score(sample: Sample, context: ContextView) -> None:
        for index, table in repeat(context, sample, measure).items():
            rows = (~table[0].isnan()).nonzero()[:, 0]
            rows = rows[rows >= context.prefix_length]
            rows = rows[job.choose(_TOKENS_PER_SAMPLE, len(rows))]
            pairs[index].append((states[index][rows], table.T[rows]))

    for sample in job.each_sample():
        job.watch(sample.content, note, partial(score, sample))
    for index in tqdm(list(pairs), "Fitting", unit="layer", disable=None, leave=False):
        inputs, scores = (torch.cat(x) for x in zip(*pairs.pop(index), strict=True))
        yield index, inputs.to(devices[index]).float(), scores.to(devices[index])


def _ridge(inputs: Tensor, targets: Tensor) -> Parameters:
    """With a penalty of 1, and none on the intercept."""
    inputs, targets = inputs.cpu().double(), targets.cpu().double()
    centred = inputs - inputs.mean(0)
    weight = torch.linalg.solve(
        centred.T @ centred + torch.eye(inputs.shape[1]), centred.T @ targets
    )
    return {"output.weight": weight.T, "output.bias": targets.mean(0) - inputs.mean(0) @ weight}


def _mlp(job: Job, inputs: Tensor, targets: Tensor) -> Parameters:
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


def _gate(job: Job, inputs: Tensor, targets: Tensor) -> Parameters:
    steps, sizes = job.steps or _GATE_STEPS, fast_kvzip.gate_sizes(job.shape)
    start = {name: torch.zeros(size) for name, size in sizes.items()}
    start |= {name: _uniform(job, *sizes[name]) for name in ("q_proj.weight", "k_proj.weight")}
    start |= {name: torch.ones(sizes[name]) for name in ("q_norm.weight", "k_norm.weight")}
    start["k_base"] = _uniform(job, *sizes["k_base"])

    def loss(gate: Parameters, rows: Tensor) -> Tensor:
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
    loss: Callable[[Parameters, Tensor], Tensor],
    optimiser_of: Callable[[list[Tensor]], torch.optim.Optimizer],
    rates: list[float],
    batch: Callable[[], Tensor],
) -> Parameters:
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
