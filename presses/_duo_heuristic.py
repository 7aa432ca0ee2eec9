"""DuoAttention's `on_the_fly_scoring`: how far back a head's mean query looks at its mean key."""

import csv
import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from transformers import AutoTokenizer

from kvcomp import LayerView, Press
from presses._downloads import from_hub
from presses._weights import Shape, Weights

_SPAN, _CHAPTERS, _MOST_TOKENS = 500, 50, 2048
_KNOWN: "weakref.WeakKeyDictionary[Any, dict[Any, Weights]]" = weakref.WeakKeyDictionary()
_WEIGHT_SUMS: "weakref.WeakKeyDictionary[Any, list[float]]" = weakref.WeakKeyDictionary()


def forget_if_changed(model: Any) -> None:
    """Drop the scores of a model whose weights have been tuned since they were measured."""
    sums = [x.detach().sum(dtype=torch.float32) for x in model.parameters() if not x.is_meta]
    found = torch.stack([x.to(sums[0].device) for x in sums]).tolist()
    if _WEIGHT_SUMS.get(model) != found:
        _KNOWN.pop(model, None)
        _WEIGHT_SUMS[model] = found


def scores_on_the_fly(model: Any, texts: Sequence[str] | None) -> Weights:
    """Measured once for each model and set of texts."""
    known = _KNOWN.setdefault(model, {})
    if texts not in known:
        if not model.name_or_path:
            raise ValueError("on_the_fly_scoring loads the model's tokenizer by name: it has none.")
        tokenizer, read = AutoTokenizer.from_pretrained(model.name_or_path), texts or _chapters()
        reach = _Reach(Shape.of(model), len(read))
        for text in read:
            ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :_MOST_TOKENS]
            with torch.no_grad(), reach(model):
                model.base_model(input_ids=ids.to(model.device), use_cache=True)
        known[texts] = Weights({"head_scores": reach.scores})
    return known[texts]


class _Reach(Press):
    """Notes each text's means, and scores them all with the last, to build each rotation once."""

    def __init__(self, shape: Shape, texts: int) -> None:
        self.scores, self.texts = torch.zeros(shape.layers, shape.kv_heads), texts
        self.means: dict[int, list[Any]] = defaultdict(list)

    def compress(self, layer: LayerView) -> LayerView:
        means = self.means[layer.index]
        means.append(
            (layer.queries_before_rope.float().mean(2), layer.keys_before_rope.float().mean(1))
        )
        if len(means) == self.texts:
            queries, keys = map(torch.stack, zip(*means, strict=True))
            turns = [layer.mean_rotation(at[None]) for at in torch.arange(_SPAN)]
            keys = torch.stack([keys @ turn for turn in turns], dim=2)  # [texts, H, span, D]
            pairs = zip(queries @ turns[-1], keys, strict=True)
            logits = torch.cat([layer.logits(q[:, :, None], k) for q, k in pairs], dim=2)
            self.scores[layer.index] = logits.softmax(-1).cumsum(-1).mean((1, 2, 3)).cpu()
        return layer


def _chapters() -> list[str]:
    try:
        path = from_hub("kmfoda/booksum", "train.csv", "dataset")
    except OSError as error:
        raise FileNotFoundError(
            f"on_the_fly_scoring could not download kmfoda/booksum. Pass `texts`. {error}"
        ) from error
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    with path.open(newline="", encoding="utf-8") as file:
        return [row["chapter"] for row in islice(csv.DictReader(file), _CHAPTERS)]
