"""How likely a model finds tokens that it is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcomp.cache.transfer import upload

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


def likelihoods(logits: Sequence[Tensor], ids: Sequence[Sequence[int]]) -> list[Likelihood]:
    """For each row, from its logits `[tokens, vocabulary]`. The device is read once for all."""
    if not logits:
        return []
    whole = logits[0] if len(logits) == 1 else torch.cat(list(logits))
    targets = upload([token for own in ids for token in own], whole.device)
    found = []
    parts = (x.split(_POSITIONS_AT_ONCE) for x in (whole, targets))
    for scores, tokens in zip(*parts, strict=True):
        chosen = scores.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]
        found.append(torch.stack([chosen, (scores.argmax(-1) == tokens).float()]))
    on_host = torch.cat(found, dim=1).cpu()
    if on_host.isnan().any():
        raise ValueError(
            "The logits hold a NaN, so no likelihood can be measured. If the model overflows in "
            "float16, load it in bfloat16 or float32."
        )
    return [
        Likelihood(tuple(own[0].tolist()), tuple(own[1].bool().tolist()))
        for own in on_host.split([len(x) for x in ids], dim=1)
    ]
