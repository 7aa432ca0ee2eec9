"""LU-KV's table: at each ratio, the slots go to the heads where they add the most."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from kvcomp import ContextView, LayerView
from presses._weights import Weights
from presses.calibration.job import Job
from presses.calibration.repetition import contribution, repeat
from presses.calibration.samples import Sample
from presses.lukv import RATIOS, LUKVPress, ranks_of, settings_of


def fit_lukv(press: LUKVPress, job: Job) -> Weights:
    """A token's utility is its largest contribution while the model repeats the sample."""
    orders, tables = {}, []

    def rank(layer: LayerView) -> None:
        orders[layer.index] = ranks_of(press, layer).argsort(dim=1, descending=True).cpu()

    def share_out(sample: Sample, context: ContextView) -> None:
        utilities = repeat(context, sample, contribution)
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
