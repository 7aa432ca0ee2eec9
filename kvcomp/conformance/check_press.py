"""`check_press`."""

import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvcomp.cache.dense import DenseLayer
from kvcomp.cache.measure import held_bytes
from kvcomp.conformance import company, stock
from kvcomp.conformance.tiny import tiny_llama, tiny_tokenizer
from kvcomp.conformance.trial import Require, Trial, close
from kvcomp.integrations.adapter.convert import ragged_layers
from kvcomp.integrations.adapter.inspection import cache_bytes, tensors_in
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press, Progress, check_is_press
from kvcomp.press.scorer import SizedPress

_CONTEXT, _SHORTER, _CALLS = 120, 53, [5] + [1] * 7  # tokens
_BATCHES_IF_ROUNDING = 8


@torch.no_grad()
def check_press(
    press: Press,
    model: Any = None,
    tokenizer: Any = None,
    *,
    kept_fraction: tuple[float, float] | None = None,
    edits: bool = False,
) -> None:
    """Raise an AssertionError that names the first rule that `press` breaks, or else print what
    was checked.

    It runs on 120 random tokens and 12 more, by default on a small random Llama of 3 layers with
    2 KV heads of size 16; your own `model` must be in float32. So give the press windows that
    fit such a context, and a seed if it is random.

    `kept_fraction` is the range that the share of entries left by the prefill must be in. By
    default it is that of the press's ratio or budget, to within a token per head. A press that
    changes or encodes keys or values, gives a bias or adds entries must say so: by its own
    `edits`, or by this one.
    """
    check_is_press(press)
    edits = edits or press.having("edits") is not None
    if model is None:
        model, tokenizer = tiny_llama(), tokenizer or tiny_tokenizer()
    parts = ModelParts.of(model)
    if parts.root.dtype != torch.float32:
        raise ValueError(f"check_press needs a float32 model; got {parts.root.dtype}.")
    vocabulary = parts.root.get_input_embeddings().num_embeddings
    ids = torch.randint(
        4, vocabulary, (_CONTEXT + sum(_CALLS),), generator=torch.Generator().manual_seed(0)
    )
    ids = ids.to(parts.input_device)
    fresh, found = copy.deepcopy(press), _state(parts, ids)

    def require(holds: Any, rule: str) -> None:
        if not holds:
            raise AssertionError(f"{type(press).__name__} breaks a rule: {rule}.")

    def trial(own: Press = press) -> Trial:
        return Trial(parts, own, tokenizer)

    in_bulk = _check_bulk(trial(), ids, require)
    first = trial().prefill([ids[:_CONTEXT]])
    size = _check_size(first, ids[:_CONTEXT], kept_fraction, edits, require)
    stored = first.stored()
    logits = _check_exactness(first, ids, edits, require)
    on_short_contexts = _check_short_contexts(trial(), ids, require)

    def go_on(run: Trial, rows: int = 1) -> Tensor:
        return torch.cat([run.feed(call, rows) for call in ids[_CONTEXT:].split(_CALLS)], dim=1)

    for own in (press, fresh):
        again = go_on(trial(own).prefill([ids[:_CONTEXT]]))[0]
        require(torch.equal(again, logits), "a used press must equal a fresh one (is it seeded?)")

    def batch_equals_alone(shift: int) -> bool:
        rows = [ids.roll(shift)[-_SHORTER:], ids.roll(shift)[:_CONTEXT]]
        alone = torch.cat([go_on(trial().prefill([row])) for row in rows])
        return close(go_on(trial().prefill(rows), rows=2), alone)

    # A batch changes the last bits of the model's keys, and now and then a code with them. So a
    # press that rounds gets other contexts too: one that mixes up rows fails on them all.
    shifts = range(_BATCHES_IF_ROUNDING if any(map(_is_rounded, stored.values())) else 1)
    require(any(map(batch_equals_alone, shifts)), "a row in a batch must equal that row alone")
    in_company = company.check(trial(), ids[:_CONTEXT], stored, require)
    require(_state(parts, ids) == found, "the model must be left as it was found")
    checked = [
        size,
        "Attention reads what is stored" + ("." if edits else ", and evicting equals masking."),
        f"{on_short_contexts}, and a row in a batch equals that row alone.",
        "A used press equals a fresh one, and the model is left as it was found.",
        *in_bulk,
        *in_company,
    ]
    if press.decodes and not _is_ever_due(press):
        checked.append(
            f"Not checked: while_decoding, as the press is not due within {len(_CALLS)} calls of "
            f"{sum(_CALLS)} tokens in all."
        )
    print("\n- ".join([f"{type(press).__name__} passes:", *checked]))


def _check_bulk(trial: Trial, ids: Tensor, require: Require) -> list[str]:
    """Compare a press that sets `in_bulk` with itself, given one layer of one row at a time."""
    press = trial.press
    if not (press._sets("in_bulk") and press.in_bulk):
        return []
    if not press._declares("in_bulk") or press._has_own_hook or press.having("cascades"):
        return [
            "Not checked in bulk: it sets in_bulk, but sees one layer at a time, as it cascades, "
            "has its own forward_hook, or holds a press that does not set in_bulk."
        ]

    def stored(own: Press, contexts: Tensor) -> list[DenseLayer]:
        """Every row of every layer, after the prefill and after the later calls."""
        run, found = replace(trial, press=own).prefill(list(contexts)), list[DenseLayer]()
        for calls in ((), ids[_CONTEXT:].split(_CALLS) if press.decodes else ()):
            for call in calls:
                run.feed(call, len(contexts))
            layers = ragged_layers(run.cache).values()
            found += [layer.row(row) for layer in layers for row in range(len(contexts))]
        return found

    # Stacking changes the last bits of a product, and now and then a code with them.
    for shift in range(_BATCHES_IF_ROUNDING):
        contexts = torch.stack([ids.roll(shift)[:_CONTEXT], ids.roll(shift).flip(0)[:_CONTEXT]])
        singly = stored(one_layer_at_a_time(press), contexts)
        agrees = all(map(company.same, singly, stored(press, contexts)))
        if agrees or not any(map(_is_rounded, singly)):
            break
    require(
        agrees,
        "it sets in_bulk, so among other layers and rows it must store what it stores of each by "
        "itself (does it mix heads, read layer.index, or draw random numbers?)",
    )
    return ["In bulk it stores what it stores of one layer at a time."]


def one_layer_at_a_time(press: Press) -> Press:
    """A twin of a class that has the same code, and does not set `in_bulk`."""
    twin = copy.copy(press)
    twin.__class__ = type(type(press).__name__, (type(press),), {"__slots__": ()})
    return twin


def _check_size(
    trial: Trial, ids: Tensor, bounds: tuple[float, float] | None, edits: bool, require: Require
) -> str:
    full: Any = DynamicCache(config=trial.parts.decoder.config)
    trial.parts.root(ids[None], **{CACHE_KEYWORD: full})
    heads = [head for layer in trial.held().values() for head in layer]
    share = sum(map(len, heads)) / (len(heads) * len(ids))
    low, high = bounds or _promised(trial.press, len(ids))
    low = 0 if trial.parts.window and bounds is None else low  # windows free more
    require(
        low <= share <= high,
        f"it must keep {low:.3f} to {high:.3f} of the entries, not {share:.3f}",
    )

    room = 0
    for index, layer in ragged_layers(trial.cache).items():
        stored, whole = layer.row(0), full.layers[index]
        keys, values, positions = stored.keys, stored.values, stored.positions
        require(stored.bias is None or edits, "it must not give entries a bias, unless edits=True")
        present = positions >= 0
        room += int(present.sum()) * (keys.shape[2] + values.shape[2]) * keys.element_size()
        slots = (positions - len(ids) + whole.keys.shape[2]).clamp(min=0)[..., None]
        for ours, theirs in zip(
            layer.converted(keys, values), (whole.keys[0], whole.values[0]), strict=True
        ):
            same = close(ours[present], theirs.take_along_dim(slots, dim=1)[present])
            require(same or edits, "it must not change keys or values, unless edits=True")
    others = held_bytes(
        tensors_in([x for i, x in enumerate(trial.cache.layers) if i not in trial.parts.layers])
    )
    require(cache_bytes(trial.cache) - others <= 1.15 * room + 256, "evicted bytes must be freed")
    promise = "no share was promised" if (low, high) == (0, 1) else f"{low:.3f} to {high:.3f}"
    return f"It keeps {share:.3f} of the entries ({promise}), and frees the rest."


def _check_short_contexts(trial: Trial, ids: Tensor, require: Require) -> str:
    """A share of a few tokens' bytes may hold no entry, and a press may then refuse it."""
    outcome = "work"
    for length in (1, 2, 5):
        try:
            logits = trial.prefill([ids[:length]]).feed(ids[-3:])
        except ValueError as error:
            if "byte_fraction" not in str(error):
                raise
            outcome = "work or are refused for their byte_fraction"
            continue
        require(logits.isfinite().all(), f"a context of {length} tokens must give finite logits")
    return f"Contexts of 1, 2 and 5 tokens {outcome}"


def _is_ever_due(press: Press) -> bool:
    calls = enumerate(zip(_CALLS, accumulate(_CALLS), strict=True), start=1)
    return any(
        press.due(Progress(number, fed, new, _CONTEXT + fed)) for number, (new, fed) in calls
    )


def _is_rounded(layer: DenseLayer) -> bool:
    has_half_bias = layer.bias is not None and layer.bias.dtype != torch.float32
    return has_half_bias or bool(layer.key_codes.tables or layer.value_codes.tables)


def _promised(press: Any, tokens: int) -> tuple[float, float]:
    if press.decodes and not isinstance(press, SizedPress):  # its size is for later calls
        return 0, 1
    if getattr(press, "budget", None) is not None:
        share = min(1, press.budget / tokens)
    elif hasattr(press, "compression_ratio"):
        share = 1 - press.compression_ratio
    else:
        return 0, 1
    return share - 1.01 / tokens, share + 1.01 / tokens


def _check_exactness(trial: Trial, ids: Tensor, edits: bool, require: Require) -> Tensor:
    evictions, logits, seen = [], [], _CONTEXT
    for call in ids[_CONTEXT:].split(_CALLS):
        evictions.append((seen, trial.held()))
        expected = stock.logits_over_stored(trial.parts, trial.cache, call)
        logits.append(trial.feed(call)[0])
        require(close(logits[-1], expected), "attention must read what is stored, and only that")
        seen += len(call)
    if not edits:
        expected = stock.masked_logits(trial.parts, ids, evictions)[_CONTEXT:]
        require(close(torch.cat(logits), expected), "evicting must equal masking")
    return torch.cat(logits)


def _state(parts: ModelParts, ids: Tensor) -> Any:
    logits = parts.root(ids[None, :8], use_cache=False).logits.tolist()
    modules = [
        (name, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)), m.training)
        for name, m in parts.root.named_modules()
    ]
    weights = [(p.requires_grad, p.grad is None) for p in parts.root.parameters()]
    return logits, modules, weights, parts.attention_name
