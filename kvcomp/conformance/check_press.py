"""`check_press`: the rules that a press must keep, alone, in a sweep and inside wrappers."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from kvcomp.cache.dense import DenseLayer, unpack
from kvcomp.cache.segment import SIDES, held_bytes
from kvcomp.conformance.selectors import check_selector
from kvcomp.conformance.trial import (
    Outputs,
    Require,
    Trial,
    call_over_stored,
    difference,
    first,
    gap,
    masked_outputs,
    stored_difference,
    tiny_llama,
    tiny_tokenizer,
)
from kvcomp.conformance.watched import reading_everything
from kvcomp.engine.context import Context
from kvcomp.engine.engine import Engine
from kvcomp.errors import UnsupportedError
from kvcomp.integrations.adapter.cache import cache_bytes, ragged_layers, tensors_in
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press, Progress, check_is_press, prepare_press
from kvcomp.press.context_view import ContextView
from kvcomp.press.layer_view import LayerView
from kvcomp.press.scorer import SizedPress
from kvcomp.press.selector import SelectorPress
from kvcomp.prompt.builder import Prompt

_CONTEXT, _SHORTER, _CALLS = 120, 53, [5] + [1] * 7  # tokens
_BATCHES_IF_ROUNDING, _BATCHES_IF_SELECTING = 8, 2
_SHARED = ("keys", "values", "positions", "queries", "hidden_states", "query_positions")


@torch.no_grad()
def check_press(
    press: Press,
    model: Any = None,
    tokenizer: Any = None,
    *,
    kept_fraction: tuple[float, float] | None = None,
    edits: bool = False,
) -> None:
    """Raise an AssertionError that names the first rule that `press` breaks, in which layer and by
    how much. If it breaks none, print what was checked.

    It runs on 120 random tokens and 12 more, by default on a small random Llama of 3 layers with
    2 KV heads of size 16; your own `model` must be in float32. So give the press windows that
    fit such a context, and a seed if it is random. The first 15 tokens are the system's, and the
    others are a user's, the assistant's and a tool's.

    `kept_fraction` is the range that the share of entries left by the prefill must be in. By
    default it is that of the press's ratio or budget, to within a token per head. A press that
    changes or encodes keys or values, gives a bias or adds entries must say so: by its own
    `edits`, or by this one.

    If the press is or holds a [selector][kvcomp.SelectorPress], what its queries read is checked
    too. Give that a budget well below 120.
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
    found = _ModelState.of(parts, ids)

    def require(rule: str, finding: str | None) -> None:
        if finding is not None:
            finding = finding[0].upper() + finding[1:]
            raise AssertionError(f"{type(press).__name__} breaks a rule: {rule}. {finding}.")

    def check_model() -> None:
        now = _ModelState.of(parts, ids)
        require("the model must be left as it was found", now.difference(found))

    checked, trial = [], Trial(parts, press, tokenizer)
    if press.query_selector is None:
        checked += _check_storing(trial, ids, kept_fraction, edits, check_model, require)
    else:
        prepare_press(press, parts.root)  # its twins would hide a selector that is out of place
        only_selects = isinstance(press, SelectorPress) and press.only_selects
        if kept_fraction is not None or not only_selects:
            storing = replace(trial, press=reading_everything(press))
            checked += _check_storing(storing, ids, kept_fraction, edits, check_model, require)
        attempts = _BATCHES_IF_ROUNDING if edits else _BATCHES_IF_SELECTING
        checked += check_selector(trial, ids[:_CONTEXT], ids[_CONTEXT:], attempts, require)
        checked.append(f"{_check_short_contexts(trial, ids, require)} under the selector.")
        check_model()
    print("\n- ".join([f"{type(press).__name__} passes:", *checked]))


def _check_storing(
    first_trial: Trial,
    ids: Tensor,
    kept_fraction: tuple[float, float] | None,
    edits: bool,
    check_model: Callable[[], None],
    require: Require,
) -> list[str]:
    """Of a press under which queries read all that it stores. Gives a line for each check."""
    press, fresh = first_trial.press, copy.deepcopy(first_trial.press)

    def trial(own: Press = press) -> Trial:
        return replace(first_trial, press=own)

    in_bulk = _check_bulk(trial(), ids, require)
    run = trial().prefill([ids[:_CONTEXT]])
    check_model()  # or another rule would get the blame
    size = _check_size(run, ids[:_CONTEXT], kept_fraction, edits, require)
    stored = run.stored()
    outputs = _check_exactness(run, ids, edits, require)
    on_short_contexts = _check_short_contexts(trial(), ids, require)

    def go_on(own: Trial, rows: int = 1) -> Outputs:
        return Outputs.joined([own.feed(call, rows) for call in ids[_CONTEXT:].split(_CALLS)], 1)

    for own in (press, fresh):
        again = go_on(trial(own).prefill([ids[:_CONTEXT]]))
        require("a used press must equal a fresh one (is it seeded?)", again.difference(outputs, 0))

    def batch_difference(shift: int) -> str | None:
        rows = [ids.roll(shift)[-_SHORTER:], ids.roll(shift)[:_CONTEXT]]
        alone = Outputs.joined([go_on(trial().prefill([row])) for row in rows], 0)
        return go_on(trial().prefill(rows), rows=2).difference(alone)

    # A batch changes the last bits of the model's keys, and now and then a code with them. So a
    # press that rounds gets other contexts too: one that mixes up rows fails on them all.
    for shift in range(_BATCHES_IF_ROUNDING if any(map(_is_rounded, stored.values())) else 1):
        if (in_batch := batch_difference(shift)) is None:
            break
    require("a row in a batch must equal that row alone", in_batch)
    among_others = _check_among_others(trial(), ids[:_CONTEXT], stored, require)
    check_model()
    checked = [
        size,
        "Attention reads what is stored" + ("." if edits else ", and evicting equals masking."),
        f"{on_short_contexts}, and a row in a batch equals that row alone.",
        "A used press equals a fresh one, and the model is left as it was found.",
        *in_bulk,
        *among_others,
    ]
    if press.decodes and not _is_ever_due(press):
        checked.append(
            f"Not checked: while_decoding, as the press is not due within {len(_CALLS)} calls of "
            f"{sum(_CALLS)} tokens in all."
        )
    return checked


def _check_bulk(trial: Trial, ids: Tensor, require: Require) -> list[str]:
    """Compare a press that sets `in_bulk` with itself, given one layer of one row at a time."""
    press = trial.press
    if not press.declared("in_bulk"):
        return []
    if not press._declares("in_bulk") or press._has_own_hook or press.having("cascades"):
        return [
            "Not checked in bulk: it sets in_bulk, but sees one layer at a time, as it cascades, "
            "has its own forward_hook, or holds a press that does not set in_bulk."
        ]

    def stored(own: Press, contexts: Tensor) -> list[tuple[int, DenseLayer]]:
        """Every row of every layer, after the prefill and after the later calls."""
        run, found = replace(trial, press=own).prefill(list(contexts)), []
        for calls in ((), ids[_CONTEXT:].split(_CALLS) if press.decodes else ()):
            for call in calls:
                run.feed(call, len(contexts))
            layers = ragged_layers(run.cache).items()
            found += [(i, x.row(row)) for i, x in layers for row in range(len(contexts))]
        return found

    # Stacking changes the last bits of a product, and now and then a code with them.
    for shift in range(_BATCHES_IF_ROUNDING):
        contexts = torch.stack([ids.roll(shift)[:_CONTEXT], ids.roll(shift).flip(0)[:_CONTEXT]])
        singly = stored(one_layer_at_a_time(press), contexts)
        pairs = zip(singly, stored(press, contexts), strict=True)
        finding = first(stored_difference(i, a, b) for (i, a), (_, b) in pairs)
        if finding is None or not any(_is_rounded(layer) for _, layer in singly):
            break
    require(
        "it sets in_bulk, so among other layers and rows it must store what it stores of each by "
        "itself (does it mix heads, read layer.index, or draw random numbers?)",
        finding,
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
    kept = {index: sum(map(len, heads)) for index, heads in trial.held().items()}
    slots = {index: len(heads) * len(ids) for index, heads in trial.held().items()}
    share = sum(kept.values()) / sum(slots.values())
    low, high = bounds or _promised(trial.press, trial.tokens(ids).roles)
    low = 0 if trial.parts.window and bounds is None else low  # windows free more
    shares = ", ".join(f"{kept[i] / slots[i]:.3f} in layer {i}" for i in kept)
    require(
        f"it must keep {low:.3f} to {high:.3f} of the entries, not {share:.3f}",
        None if low <= share <= high else f"it keeps {shares}",
    )

    room, held = dict[int, int](), dict[int, int]()
    for index, layer in ragged_layers(trial.cache).items():
        stored, whole = layer.row(0), full.layers[index]
        keys, values, positions = stored.keys, stored.values, stored.positions
        present = positions >= 0
        room[index] = int(present.sum()) * (keys.shape[2] + values.shape[2]) * keys.element_size()
        held[index] = sum(x.nbytes for x in {x for y in layer.segments(0) for x in y.tensors()})
        if edits:
            continue
        if (bias := stored.bias) is not None:
            given = f"in layer {index}, it gives up to {gap(bias, torch.zeros_like(bias)):.3g}"
            require("it must not give entries a bias, unless edits=True", given)
        places = (positions - len(ids) + whole.keys.shape[2]).clamp(min=0)[..., None]
        sides = zip(SIDES, (keys, values), layer.converted(whole.keys, whole.values), strict=True)
        for side, ours, theirs in sides:
            theirs = theirs[0].take_along_dim(places, dim=1)
            finding = difference(f"in layer {index}, the {side}", ours[present], theirs[present])
            require("it must not change keys or values, unless edits=True", finding)
    others = held_bytes(
        tensors_in([x for i, x in enumerate(trial.cache.layers) if i not in trial.parts.layers])
    )
    total, allowed = cache_bytes(trial.cache) - others, int(1.15 * sum(room.values())) + 256
    if total > allowed:
        worst = max(room, key=lambda index: held[index] - room[index])
        require(
            "evicted bytes must be freed",
            f"the cache holds {total} bytes, where {allowed} are allowed. In layer {worst}, it "
            f"holds {held[worst]} for keys and values of {room[worst]}",
        )
    promise = "no share was promised" if (low, high) == (0, 1) else f"{low:.3f} to {high:.3f}"
    return f"It keeps {share:.3f} of the entries ({promise}), and frees the rest."


def _check_short_contexts(trial: Trial, ids: Tensor, require: Require) -> str:
    """A share of a few tokens' bytes may hold no entry, and a press may then refuse it."""
    outcome = "work"
    for length in (1, 2, 5):
        try:
            outputs = trial.prefill([ids[:length]]).feed(ids[-3:])
        except ValueError as error:
            if "byte_fraction" not in str(error):
                raise
            outcome = "work or are refused for their byte_fraction"
            continue
        places = {f"of attention's outputs in layer {i}": x for i, x in outputs.attended.items()}
        for place, numbers in (places | {"logits": outputs.logits}).items():
            if count := int((~numbers.isfinite()).sum()):
                rule = f"a context of {length} tokens must give finite logits"
                require(rule, f"{count} {place} are NaN or infinite")
    return f"Contexts of 1, 2 and 5 tokens {outcome}"


def _is_ever_due(press: Press) -> bool:
    calls = enumerate(zip(_CALLS, accumulate(_CALLS), strict=True), start=1)
    return any(
        press.due(Progress(number, fed, new, _CONTEXT + fed)) for number, (new, fed) in calls
    )


def _is_rounded(layer: DenseLayer) -> bool:
    has_half_bias = layer.bias is not None and layer.bias.dtype != torch.float32
    return has_half_bias or bool(layer.key_codes.tables or layer.value_codes.tables)


def _promised(press: Any, roles: Tensor) -> tuple[float, float]:
    tokens, protecting = len(roles), press.having("_protected_roles")
    protected = (
        sum((roles == x).sum().item() for x in protecting._protected_roles) if protecting else 0
    )
    press = press.press if press is protecting else press
    if press.decodes and not isinstance(press, SizedPress):  # its size is for later calls
        return 0, 1
    if selectors := [x for x in press.walk() if isinstance(x, SelectorPress)]:
        # A selector's size is of what is read, so only the ratio of presses before it is a promise.
        follows = press is not selectors[0] and all(x.only_selects for x in selectors)
        if not (follows and getattr(press, "compression_ratio", False)):
            return 0, 1
    if getattr(press, "budget", None) is not None:
        share = min(1, press.budget / tokens)
    elif hasattr(press, "compression_ratio"):
        share = 1 - press.compression_ratio * (1 - protected / tokens)
    else:
        return 0, 1
    return share - 1.01 / tokens, share + 1.01 / tokens


def _check_exactness(trial: Trial, ids: Tensor, edits: bool, require: Require) -> Outputs:
    evictions, calls, seen = [], [], _CONTEXT
    for call in ids[_CONTEXT:].split(_CALLS):
        evictions.append((seen, trial.held()))
        expected = call_over_stored(trial.parts, trial.cache, call)({})
        calls.append(trial.feed(call))
        require("attention must read what is stored, and only that", calls[-1].difference(expected))
        seen += len(call)
    outputs = Outputs.joined(calls, 1)
    if not edits:
        expected = masked_outputs(trial.parts, ids, evictions).after(_CONTEXT)
        require("evicting must equal masking", outputs.difference(expected))
    return outputs


class _ModelState(NamedTuple):
    outputs: Outputs
    facts: dict[str, Any]  # by what they are of, which names the layer

    @classmethod
    def of(cls, parts: ModelParts, ids: Tensor) -> "_ModelState":
        outputs = Outputs.of_call(parts, ids[None, :8], use_cache=False)
        facts: dict[str, Any] = {"the attention implementation": parts.attention_name}
        for name, module in parts.root.named_modules(prefix="model"):
            facts[f"the number of hooks on {name}"] = len(module._forward_hooks)
            facts[f"the number of pre-hooks on {name}"] = len(module._forward_pre_hooks)
            facts[f"{name}.training"] = module.training
            facts |= {f"the attribute {name}.{x}": "set" for x in vars(module)}
        for name, weight in parts.root.named_parameters(prefix="model"):
            facts[f"{name}.requires_grad"] = weight.requires_grad
            facts[f"{name}.grad"] = "missing" if weight.grad is None else "set"
        return cls(outputs, facts)

    def difference(self, before: "_ModelState") -> str | None:
        for what in before.facts | self.facts:
            then, now = (x.facts.get(what, "missing") for x in (before, self))
            if then != now:
                return f"{what} was {then}, and is now {now}"
        return self.outputs.difference(before.outputs, allowed=0)


class _Witness(Press):
    """A cell that keeps everything, and remembers what all the cells were given."""

    def __init__(self) -> None:
        self.views: list[LayerView] = []
        self._given: list[tuple[int, str, Tensor, Tensor]] = []

    def compress(self, layer: LayerView) -> LayerView:
        self.views.append(layer)
        self._remember(layer, _SHARED)
        return layer

    def finish(self, context: ContextView) -> None:
        for layer in context.layers.values():
            self._remember(layer, _SHARED[:3])

    def check_unwritten(self, require: Require) -> None:
        for index, name, now, then in self._given:
            size = gap(now, then)
            require(
                f"it must not write to layer.{name}, which other cells share",
                f"in layer {index}, it changes them by up to {size:.3g}" if size else None,
            )

    def _remember(self, layer: LayerView, names: tuple[str, ...]) -> None:
        tensors = {name: getattr(layer, name) for name in names}
        self._given += [(layer.index, name, x, x.clone()) for name, x in tensors.items()]


def _check_among_others(
    trial: Trial, ids: Tensor, alone: dict[int, DenseLayer], require: Require
) -> list[str]:
    """`alone` is what the press stored of `ids` by itself. Gives a line for each check."""
    press, witness = trial.press, _Witness()
    unsized = _unsized(press)
    template = None if trial.tokenizer is None else ChatTemplate(trial.tokenizer)
    try:  # the press's second cell reuses what its first has shared
        whole, one, other, *resized = Engine(trial.parts).compress(
            Prompt(trial.tokens(ids)), [witness, press, press, *unsized], template=template
        )
    finally:  # the engine has an error of its own for some such writes
        witness.check_unwritten(require)
    for cell in (one, other):
        found = first(stored_difference(i, x, _stored(cell, i)) for i, x in alone.items())
        require("in a sweep it must store what it stores alone", found)
    if press._has_own_hook:
        return [
            "In a sweep it stores what it stores alone, from a prefill of its own.",
            "Not checked inside wrappers, which refuse a press with its own forward_hook.",
        ]
    checked = ["In a sweep it stores what it stores alone, and leaves the other cells as they are."]
    if resized and one.stack.entries < whole.stack.entries:
        counts = ", ".join(
            f"{_entries(resized[0], i)} of {_entries(whole, i)} in layer {i}" for i in alone
        )
        grows = resized[0].stack.entries > one.stack.entries
        require(
            "it must follow the size that `resized` gives it (did it keep the old one?)",
            None if grows else f"resized to remove nothing, it keeps {counts}",
        )
        checked.append("It follows another size, as sweeps and wrappers set it.")
    if press.decodes or press.has_finish:
        when = "while decoding" if press.decodes else "after the whole prefill"
        return [*checked, f"Not checked inside wrappers that go layer by layer: it acts {when}."]
    return [*checked, *_check_wrapped(press, witness.views, require)]


def _unsized(press: Press) -> list[Press]:
    """The press with its size taken away, if it has one to take."""
    sized = getattr(press, "compression_ratio", None) or getattr(press, "budget", None)
    if press.decodes or not sized or isinstance(press, SelectorPress):
        return []
    try:
        return [press.resized()]
    except TypeError:  # its ratio is only nominal
        return []


def _check_wrapped(press: Press, views: list[LayerView], require: Require) -> Iterator[str]:
    """Hand the press the kinds of view that wrappers make."""
    for place, variants in (("after a head-wise press", _survivors), ("on a section", _sections)):
        try:
            for view in views:
                one, other = (_pressed(press, x, place, require) for x in variants(view))
                require(
                    f"inside a wrapper, {place}, it must read only the entries that it is given "
                    "(slots at position -1 are empty)",
                    stored_difference(view.index, one, other),
                )
        except UnsupportedError as error:
            yield f"Inside a wrapper, {place}, it refuses to run: {error}"
        else:
            yield f"Inside a wrapper, {place}, it reads only the entries that it is given."


def _survivors(view: LayerView) -> list[LayerView]:
    """Heads of unequal length, twice, with different contents in the empty slots."""
    heads = torch.arange(len(view.keys), device=view.keys.device)[:, None]
    return _with_other_filling(view.keep((view.positions % 4 != 1) | (heads % 2 == 0)))


def _sections(view: LayerView) -> list[LayerView]:
    return [x.section(view.seen // 2, view.seen) for x in _survivors(view)]


def _with_other_filling(view: LayerView) -> list[LayerView]:
    empty = (view.positions < 0)[..., None]
    keys, values = view.keys.masked_fill(empty, 9.0), view.values.masked_fill(empty, 9.0)
    return [view, replace(view, keys=keys, values=values)]


def _pressed(press: Press, view: LayerView, place: str, require: Require) -> DenseLayer:
    kept = press.compress(replace(view, notes={}))
    known = (kept.positions < 0) | kept.mask_of(view) | (kept.positions == view.seen - 1)
    require(
        f"inside a wrapper, {place}, it must not bring back evicted entries",
        None if known.all() else f"in layer {view.index}, it brings back {int((~known).sum())}",
    )
    return DenseLayer(kept.keys, kept.values, kept.positions, kept._bias)


def _stored(context: Context, index: int) -> DenseLayer:
    return unpack(context.stack.segments(index))


def _entries(context: Context, index: int) -> int:
    return sum(len(segment.keys) for segment in context.stack.segments(index))
