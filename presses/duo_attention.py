"""DuoAttention (arXiv 2410.10819)."""

import contextlib
import csv
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from kvcomp import LayerView, Press, Progress, check_count, weights_digest
from presses._arguments import OtherwiseSized, check_range
from presses._maths import beside, decimal
from presses._weights import (
    Method,
    Shape,
    Weights,
    WeightsPath,
    from_hub,
    from_url,
    model_name,
    read_json,
)

_TABLE = "full_attention_heads.tsv"
_URL = (
    "https://raw.githubusercontent.com/mit-han-lab/duo-attention/refs/heads/main/attn_patterns/"
    "{}/lr=0.02-reg=0.05-ctx=1000_{}-multi_passkey10/"
)
_PUBLISHED = {  # each model, and the length that its gates were trained up to
    "Meta-Llama-3.1-8B-Instruct": 128000,
    "Llama-2-7B-32K-Instruct": 32000,
    "Llama-3-8B-Instruct-Gradient-1048k": 32000,
    "Llama-3-8B-Instruct-Gradient-4194k": 32000,
    "Mistral-7B-Instruct-v0.2": 32000,
    "Mistral-7B-Instruct-v0.3": 32000,
}
_SPAN, _CHAPTERS, _MOST_TOKENS = 500, 50, 2048  # for on_the_fly_scoring
# By model: the digest of its weights, and the scores that were measured with them, by their texts.
_MEASURED = weakref.WeakKeyDictionary[Any, tuple[str, dict[Any, Weights]]]()


@dataclass
class DuoAttentionPress(OtherwiseSized):
    """Keep only the first and the newest tokens in the heads that retrieve least.

    Those are the streaming heads. The other heads keep everything.

    Args:
        head_compression_ratio: The share of the model's KV heads that stream.
        on_the_fly_scoring: Whether the heads are scored by a heuristic, in place of `weights`.
        sink_size: The number of first tokens that a streaming head keeps. By default it is that of
            the weights, or else 128.
        recent_size: The number of newest tokens that a streaming head keeps. By default it is that
            of the weights, or else 256.
        sliding: Whether the window of newest tokens moves on while decoding.
        texts: The texts for `on_the_fly_scoring`. By default some are downloaded.
    """

    head_compression_ratio: float = 0.0
    on_the_fly_scoring: bool = False
    _: KW_ONLY
    sink_size: int | None = None
    recent_size: int | None = None
    sliding: bool = False
    texts: Sequence[str] | None = field(default=None, repr=False)
    weights: WeightsPath = None
    in_bulk = True
    _sized_by = "its head_compression_ratio"

    def __post_init__(self) -> None:
        check_range("head_compression_ratio", self.head_compression_ratio, 0, 1)
        for name, least in (("sink_size", 0), ("recent_size", 1)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), least)
        if self.on_the_fly_scoring and self.weights is not None:
            raise ValueError("Give on_the_fly_scoring or weights, not both.")
        if self.texts is not None:
            self.texts = (self.texts,) if isinstance(self.texts, str) else tuple(self.texts)
            if not self.on_the_fly_scoring:
                raise ValueError("texts are read only with on_the_fly_scoring=True.")
            if not self.texts or not all(isinstance(x, str) and x.strip() for x in self.texts):
                raise ValueError("texts must be one or more strings, none of them blank.")
        self.weights = DUO_ATTENTION.checked_path(self.weights)

    @property
    def decodes(self) -> bool:
        return self.sliding

    @property
    def differs_from_paper(self) -> str:  # type: ignore[override]
        return "" if self.sliding else "prefill only"

    def prepare(self, model: Any) -> None:
        if self.on_the_fly_scoring:
            _forget_if_tuned(model)
            _scores_on_the_fly(model, self.texts)
        else:
            DUO_ATTENTION.check(self, model)

    def compress(self, layer: LayerView) -> LayerView:
        if self.on_the_fly_scoring:
            weights = _scores_on_the_fly(layer.model, self.texts)
        else:
            weights = DUO_ATTENTION.load(self, layer.model)
        attending = Shape.of(layer.model).attending
        scores = weights.tensors["head_scores"][attending]
        places = scores.flatten().argsort(descending=True, stable=True).argsort().view_as(scores)
        streaming = round(scores.numel() * decimal(self.head_compression_ratio))
        own = places[[attending.index(index) for index in layer.indices]].flatten()
        retrieves = own < scores.numel() - streaming
        if retrieves.all():
            return layer
        at, (sink, recent) = layer.positions, window_of(self, weights.settings)
        window = (at < sink) | (at >= layer.seen - recent)
        return layer.keep(beside(layer, retrieves)[:, None] | window)

    def due(self, progress: Progress) -> bool:
        return True

    def while_decoding(self, layer: LayerView) -> LayerView:
        return self.compress(layer)


def window_of(press: DuoAttentionPress, settings: dict[str, Any]) -> tuple[int, int]:
    sink = settings.get("sink_size", 128) if press.sink_size is None else press.sink_size
    return sink, press.recent_size or settings.get("recent_size", 256)


def _download(press: DuoAttentionPress, model: Any) -> Path:
    name = model_name(model)
    name = name if name in _PUBLISHED else f"Meta-{name}"
    if name not in _PUBLISHED:
        raise FileNotFoundError(f"head scores are published for {', '.join(_PUBLISHED)}.")
    folder = _URL.format(name, _PUBLISHED[name])
    from_url(folder + "config.json")
    return from_url(folder + _TABLE).parent


def _read_published(path: Path) -> Weights:
    """The authors' folder, or only a table with a row for each layer."""
    settings = {}
    if path.is_dir():
        with contextlib.suppress(FileNotFoundError):
            config = read_json(path / "config.json")
            settings = {name: int(config[name]) for name in ("sink_size", "recent_size")}
        path = path / _TABLE
    scores = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    if settings:  # the authors' gates overshoot in training. A user's scores may have any scale.
        scores = scores.clip(0, 1)
    return Weights({"head_scores": torch.from_numpy(scores)}, settings)


DUO_ATTENTION = Method(
    "duo_attention",
    _download,
    _read_published,
    lambda shape, _: {"head_scores": (shape.layers, shape.kv_heads)},
)


def _forget_if_tuned(model: Any) -> None:
    digest = weights_digest(model)
    if model not in _MEASURED or _MEASURED[model][0] != digest:
        _MEASURED[model] = digest, {}


def _scores_on_the_fly(model: Any, texts: Sequence[str] | None) -> Weights:
    """How far back a head's mean query looks at its mean key. It is measured once."""
    known = _MEASURED.setdefault(model, ("", {}))[1]
    if texts not in known:
        if not model.name_or_path:
            raise ValueError("on_the_fly_scoring loads the model's tokenizer by name: it has none.")
        tokenizer, read = AutoTokenizer.from_pretrained(model.name_or_path), texts or _chapters()
        scorer = _HeadScorer(Shape.of(model), len(read))
        for text in read:
            ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :_MOST_TOKENS]
            with torch.no_grad(), scorer(model):
                model.base_model(input_ids=ids.to(model.device), use_cache=True)
        known[texts] = Weights({"head_scores": scorer.scores})
    return known[texts]


class _HeadScorer(Press):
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
