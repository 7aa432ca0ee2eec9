"""How likely a model finds tokens that it is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor

from kvcomp.cache.transfer import Download, upload

_POSITIONS_AT_ONCE = 256  # bounds the float32 copy of a large vocabulary's logits


@dataclass(frozen=True)
class Likelihood:
    """With one entry for each token."""

    log_probabilities: tuple[float, ...] = ()
    is_greedy: tuple[bool, ...] = ()  # whether it was the model's own first choice

    @classmethod
    def joined(cls, parts: Sequence["Likelihood"]) -> "Likelihood":
        return cls(
            tuple(x for part in parts for x in part.log_probabilities),
            tuple(x for part in parts for x in part.is_greedy),
        )

    @property
    def total(self) -> float:
        return math.fsum(self.log_probabilities)


class MeasuredLikelihoods:
    """Those of several rows, on their way to the host. The device is read once for all."""

    def __init__(self, logits: Sequence[Tensor], ids: Sequence[Sequence[int]]) -> None:
        """From each row's logits `[tokens, vocabulary]`."""
        whole = logits[0] if len(logits) == 1 else torch.cat(list(logits))
        targets = upload([token for own in ids for token in own], whole.device)
        found = []
        parts = (x.split(_POSITIONS_AT_ONCE) for x in (whole, targets))
        for scores, tokens in zip(*parts, strict=True):
            chosen = scores.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]
            found.append(torch.stack([chosen, (scores.argmax(-1) == tokens).float()]))
        self._download = Download(torch.cat(found, dim=1))
        self._starts = [0, *accumulate(map(len, ids))]

    def read(self) -> list[Likelihood | ValueError]:
        log_probabilities, is_greedy = self._download.tolist()
        return [
            ValueError(
                "The logits hold a NaN, so no likelihood can be measured. If the model overflows "
                "in float16, load it in bfloat16 or float32."
            )
            if any(map(math.isnan, log_probabilities[own]))
            else Likelihood(tuple(log_probabilities[own]), tuple(map(bool, is_greedy[own])))
            for own in starmap(slice, pairwise(self._starts))
        ]


def likelihoods(logits: Sequence[Tensor], ids: Sequence[Sequence[int]]) -> list[Likelihood]:
    """`MeasuredLikelihoods`, read at once."""
    found = []
    for outcome in MeasuredLikelihoods(logits, ids).read():
        if isinstance(outcome, ValueError):
            raise outcome
        found.append(outcome)
    return found
