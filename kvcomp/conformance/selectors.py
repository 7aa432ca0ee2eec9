"""The rules that a selector must keep. `check_press.py` has those for what a press stores."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from kvcomp import keys
from kvcomp.conformance.trial import (
    Outputs,
    Require,
    Selected,
    Trial,
    call_over_stored,
    difference,
    first,
)
from kvcomp.conformance.watched import Choice, Watch, always_selecting, watched
from kvcomp.press.base import Press, attributes
from kvcomp.press.selector import Pages, checked_tensors


def check_selector(
    trial: Trial, context: Tensor, later: Tensor, attempts: int, require: Require
) -> list[str]:
    """Gives a line for each check. `later` are the tokens that follow the context.

    Other shapes change the last bits of a score, and now and then a choice with them. So runs are
    compared on so many `attempts`, of which a faulty selector fails all.
    """
    trial = replace(trial, press=always_selecting(trial.press))
    press, selector, calls = (
        trial.press,
        trial.press.query_selector,
        later.split([len(later) - 1, 1]),
    )
    outputs, choices = _check_one_run(replace(trial, press=watched(press)), context, calls, require)

    def run(contexts: list[Tensor], calls: tuple[Tensor, ...]) -> Outputs:
        own = replace(trial).prefill(contexts)
        return Outputs.joined([own.feed(x, len(contexts)) for x in calls], 1).of_last_row()

    def differs(other: Callable[[Tensor], Outputs]) -> str | None:
        for shift in range(attempts):
            own = context.roll(shift)
            if not (finding := other(own).difference(run([own], calls) if shift else outputs)):
                break
        return finding

    require(
        "a second run must equal the first (is what `tables` draws seeded?)",
        run([context], calls).difference(outputs, 0),
    )
    masked = (
        "does it use scores beyond a query's own entry? step.softmax and step.visible omit them"
    )
    if not press.decodes:  # which stores other entries if it is called at other times
        require(
            f"a choice must not depend on later tokens, so tokens that are fed at once must equal "
            f"those fed one by one ({masked})",
            differs(lambda own: run([own], later.split(1))),
        )
    require(
        "a choice must not depend on other rows or on the room N and P, so beside a longer row a "
        f"row must equal itself alone ({masked})",
        differs(lambda own: run([own.flip(0).repeat(3), own], calls)),
    )
    apart = "other rows" if press.decodes else "later tokens, on other rows"
    return [
        "Attention reads what is selected, as the stock model does under the same masks.",
        choices.summary(),
        f"A choice does not depend on {apart} or on an earlier run.",
        "Neither index nor select waits for the device, and a page's index depends on it alone.",
        _check_unsized(trial, context, calls, require)
        if _is_sized(selector) and not choices.gives_logits
        else "Not checked without a size: it has none to take away, or gives its own logits.",
    ]


def _check_one_run(
    trial: Trial, context: Tensor, calls: tuple[Tensor, ...], require: Require
) -> tuple[Outputs, "_Choices"]:
    """All that can be seen by watching. The most telling rule is reported first."""
    selector, outputs, findings, states = trial.press.query_selector, [], [], []
    tokens, lines = len(context) + sum(map(len, calls)), list[str | None]()
    # A press that also evicts may take its ratio to be of all tokens.
    choices = _Choices(selector.budget or math.ceil((1 - selector.compression_ratio) * tokens))
    watch = Watch(choices.add, lambda *call: lines.append(_lines_difference(*call)))
    with watch.open():
        trial.prefill([context])
        for call in calls:
            stock, choices.by_layer = call_over_stored(trial.parts, trial.cache, call), {}
            outputs.append(trial.feed(call))
            findings.append(outputs[-1].difference(stock(choices.selected())))
            states.append(_state_of(watch.selector))
    before, after = states
    changed = first(name for name in after if after[name] != before.get(name))

    require(
        "it must not wait for the device, which a CUDA graph cannot do (keep numbers in tensors, "
        "and use torch.where, step.top or step.where)",
        watch.waited,
    )
    require(
        "it must make its tensors on the model's device (pass device=step.queries.device)",
        watch.left_on_host,
    )
    require(
        "it must not use torch's generator, which the rows of a batch share (use step.random())",
        watch.drew,
    )
    require(
        "it must keep only settings on self, as one press serves many rows (what it must remember "
        "goes into `index` or `tables`)",
        changed and f"self.{changed} changes from one call to the next",
    )
    require(
        "it sets takes_any_size, so it must know its size only by step.budget, as rows of other "
        "sizes share the call",
        watch.read_size if selector._declares("takes_any_size") else None,
    )
    require(
        "a line of the index must depend on its own page alone, as later pages are indexed one by "
        "one (what describes the whole context goes into `tables`)",
        first(lines),
    )
    require(
        "attention must read what is selected, and only that (does select write to a tensor of "
        "the view?)",
        first(findings),
    )
    require(
        "a query must not read more than step.budget, beside the newest and sampled entries "
        "(step.top keeps to it)",
        choices.excess,
    )
    return Outputs.joined(outputs, 1), choices


def _state_of(selector: Press) -> dict[str, str]:
    return {k: keys.of_object(x, unreadable="the same") for k, x in attributes(selector).items()}


def _is_sized(press: Press) -> bool:
    return bool(getattr(press, "budget", None) or getattr(press, "compression_ratio", None))


def _lines_difference(pages: Pages, index: Callable[[Pages], Mapping[str, Tensor]]) -> str | None:
    """Between the last page's lines when it is among the others, and when it is alone."""
    if pages.keys.shape[2] == 1:
        return None
    among = checked_tensors(index(pages), "index", pages.layer, tuple(pages.keys.shape[:3]))
    alone = index(replace(pages, keys=pages.keys[:, :, -1:]))
    what = f"in layer {pages.layer}, alone and among other pages, a page's"
    findings = []
    for name, lines in among.items():
        scale = lines[:, :, -1:].abs().amax().clamp(min=1) if lines.is_floating_point() else 1
        findings.append(
            difference(f"{what} {name!r}", lines[:, :, -1:] / scale, alone[name] / scale)
        )
    return first(findings)


class _Choices:
    """What the one row of a run selects."""

    def __init__(self, budget: int) -> None:
        self.by_layer: dict[
            int, list[Selected]
        ] = {}  # of one call, whose queries may come in parts
        self.excess: str | None = None
        self.gives_logits = False
        self.varies = False  # whether the scores decide how many entries a query reads
        self._budget, self._read, self._seen = budget, 0.0, 0.0

    def add(self, choice: Choice) -> None:
        step, inputs = choice.step, choice.step._checked(choice.selection)
        numbers, is_recent = inputs.numbers(), inputs.is_recent()
        shape = *step.queries.shape[:4], is_recent.shape[4] + 1

        def by_number(values: Tensor, otherwise: float) -> Tensor:
            places = numbers.expand(*shape[:4], -1)
            spread = values.new_full(shape, otherwise).scatter(4, places, values.expand_as(places))
            return spread[..., :-1]

        drawn = torch.zeros_like(inputs.pages).float() if inputs.added is None else inputs.added
        added = by_number(drawn.repeat_interleave(inputs.page_size, 4), -torch.inf)
        in_pages, is_given = added > -torch.inf, torch.zeros_like(added).bool()
        self._read += float((in_pages | is_recent).sum())
        self._seen += float(step.seen.sum()) * shape[2]
        counts = in_pages.sum(4)
        self.varies |= bool((counts.amax((1, 2)) - counts.amin((1, 2)) >= inputs.page_size).any())
        if inputs.added is None:
            self._note_excess(choice, int(counts.max()), inputs.page_size)
        if (given := inputs.products) is not None:
            cap, self.gives_logits, is_given = inputs.rule.softcap, True, in_pages
            given = by_number(given if cap is None else torch.tanh(given / cap) * cap, 0)
            added = added + (given - step.logits()).where(in_pages, 0)
        selected = Selected(added.masked_fill(is_recent, 0)[0], is_given[0])
        self.by_layer.setdefault(step.layer, []).append(selected)

    def _note_excess(self, choice: Choice, count: int, size: int) -> None:
        """The budget may be rounded up to whole pages, and the query's own page read besides."""
        budget, layer = self._budget, choice.step.layer
        if count > max(-(-budget // size) * size + size, choice.least) and self.excess is None:
            self.excess = f"in layer {layer}, one reads {count} entries with a budget of {budget}"

    def selected(self) -> dict[int, Selected]:
        return {
            layer: Selected(*(torch.cat(x, dim=2) for x in zip(*own, strict=True)))
            for layer, own in self.by_layer.items()
        }

    def summary(self) -> str:
        if self._read == self._seen:
            return "Not checked on a real choice: it reads everything. Give it a smaller size."
        return f"Where it selects, a query reads {self._read / self._seen:.3f} of the entries."


def _check_unsized(
    trial: Trial, context: Tensor, calls: tuple[Tensor, ...], require: Require
) -> str:
    try:
        unsized = trial.press.query_selector.resized()
    except TypeError:
        unsized = None
    otherwise = "Not checked without a size: it is also sized in another way."
    if unsized is None or any(map(_is_sized, unsized.walk())):
        return otherwise
    choices, question = _Choices(len(context) + len(calls[0])), calls[0]
    with Watch(choices.add, lambda *_: None).open():
        run = replace(trial, press=watched(unsized)).prefill([context])
        expected = call_over_stored(run.parts, run.cache, question)({})
        finding = run.feed(question).difference(expected)
    if choices.varies:
        return otherwise
    require(
        "with no size it must read everything, and so equal no press (does it go by step.budget?)",
        finding,
    )
    return "With no budget or ratio, it gives the plain model's logits."
