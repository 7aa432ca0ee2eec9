"""Any press, with the tokens of some roles kept whole inside its budget.

The press gets its usual views, marked with a `Protection` of `roles.py`, and a size that leaves
room for the protected entries. What it returns is then checked.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvcomp.errors import UnsupportedError
from kvcomp.model.tokens import Role
from kvcomp.press.base import Press, Progress
from kvcomp.press.budget import kept_count
from kvcomp.press.context_view import ContextView
from kvcomp.press.entries import write_counts
from kvcomp.press.layer_view import LayerView
from kvcomp.press.roles import Protection, Sections, count_of, role_named


@dataclass
class ProtectedPress(Press):
    """Keep every token of some roles, and let a press choose among the others.

    The protected tokens count towards a `budget`, which must be larger than their number. A ratio
    is a share of the other tokens. Protected entries are never merged or fitted. They are rounded
    by a codec, lose channels, are re-rotated and leave a sliding window like any others, and a
    selector need not read them.

    Args:
        press: Any press, with the ratio or the budget.
        roles: Some of "system", "user", "assistant" and "tool". The tools' schemas count as
            "system".
    """

    press: Press
    roles: Sequence[str] = ("system",)
    in_bulk = True
    takes_any_length = True

    def __post_init__(self) -> None:
        if not isinstance(self.press, Press):
            raise TypeError(f"ProtectedPress wraps a Press; got {self.press!r}.")
        names = [self.roles] if isinstance(self.roles, str) else self.roles
        if not isinstance(names, Iterable) or not (roles := sorted(set(map(role_named, names)))):
            raise ValueError(f"roles must name at least one role; got {self.roles!r}.")
        self.roles = tuple(role.name.lower() for role in roles)
        if self.press.having("_protected_roles") is not None:
            raise TypeError("This press is protected already. Give one ProtectedPress all roles.")
        if (inner := self.press.having("_has_own_hook")) is not None:
            raise TypeError(
                f"{type(inner).__name__} has a forward_hook of its own, which would not run inside "
                "ProtectedPress. Do its work in `compress`, or protect nothing."
            )

    @property
    def _protected_roles(self) -> tuple[Role, ...]:
        return tuple(map(role_named, self.roles))

    def _check_inside(self, outermost: Press) -> None:
        """A press beside this one would evict what this one has kept."""
        super()._check_inside(outermost)
        parts = list(outermost.walk())
        covered = {id(x) for part in parts if part._protected_roles for x in part.walk()}
        for part in parts:
            is_around = part.having("_protected_roles") is not None
            if not (is_around or id(part) in covered or part._stores_all_as_it_is):
                raise UnsupportedError(
                    f"{type(part).__name__} lies outside ProtectedPress, and need not keep what "
                    f"that protects. Put ProtectedPress around the {type(outermost).__name__}."
                )

    def compress(self, layer: LayerView) -> LayerView:
        return self._on_layer(layer, "compress")

    def while_decoding(self, layer: LayerView) -> LayerView:
        return self._on_layer(layer, "while_decoding")

    def finish(self, context: ContextView) -> None:
        with self._protecting(context) as press:
            press.finish(context)

    def finish_decoding(self, context: ContextView) -> None:
        with self._protecting(context) as press:
            press.finish_decoding(context)

    def planned_replays(self, context: ContextView) -> Iterable[Tensor]:
        with self._protecting(context) as press:
            return list(press.planned_replays(context))

    def _on_layer(self, layer: LayerView, method: str) -> LayerView:
        sections, row = self._sections(layer), layer._inputs.rows[0]
        if row.tokens and row.seen < len(row.tokens) and layer._inputs.parts.window is None:
            # A prefill in chunks is refused at the first, with the number for all of them.
            in_all = row.roles.sections(self._protected_roles, 0, len(row.tokens))
            self.press.with_room_for(count_of(in_all))
        press = self.press.with_room_for(count_of(sections))
        step: Callable[[LayerView], LayerView] = getattr(press, method)
        if not sections:
            return step(layer)
        shown = _shown(layer, sections, press, count_of(sections))
        return self._checked(step(shown), shown, layer)

    @contextmanager
    def _protecting(self, context: ContextView) -> Iterator[Press]:
        """Within the block, the context's layers are protected, and the press is sized for that."""
        given, as_given = dict(context.layers), context._as_given
        sections = {index: self._sections(layer) for index, layer in given.items()}
        room = max(map(count_of, sections.values()))  # a sliding layer may have fewer
        press = self.press.with_room_for(room)
        shown = {i: _shown(given[i], own, press, room) for i, own in sections.items() if room}
        was_untouched = context._is_untouched
        context.layers.update(shown)
        if was_untouched:  # so that a sweep's ratios still share their scores
            context._as_given = {i: (x, dict(x.notes)) for i, x in context.layers.items()}
        try:
            yield press
        finally:
            context._as_given = as_given
        for index, layer in shown.items():
            assert layer._protection is not None
            if layer._protection.spared_keys and context._next_position_id is not None:
                raise UnsupportedError(
                    f"{type(press).__name__} moves the position ids, so protected keys must turn "
                    "with the others. Give `edit` the very tensor that `rotated_keys` returns."
                )
            if index in context.layers:
                context.layers[index] = self._checked(context.layers[index], layer, given[index])

    def _sections(self, layer: LayerView) -> Sections:
        """Rows that share a view have the same: see `PressRunner._row_key`."""
        inputs = layer._inputs
        oldest = inputs.rule.oldest_visible(layer.seen)
        by_row = [x.roles.sections(self._protected_roles, oldest, x.seen) for x in inputs.rows]
        assert by_row.count(by_row[0]) == len(by_row)
        return by_row[0]

    def _checked(self, kept: LayerView, shown: LayerView, given: LayerView) -> LayerView:
        """What the press has `kept` of the view that it was `shown`, as a part of the `given`."""
        name, protection = type(self.press).__name__, shown._protection
        if not isinstance(kept, LayerView):
            return kept  # the engine says what is wrong with it
        assert protection is not None
        if write_counts([shown.keys, shown.values]) != protection.writes:
            raise UnsupportedError(
                f"{name} writes to the keys or values in place, so protected entries cannot be "
                "spared. Have it return layer.edit(...)."
            )
        if kept is shown:
            return given
        if kept._protection is not protection and not kept.is_edited:  # as from `keep_sections`
            if (selection := kept._selection_of(shown)) is not None:
                kept = selection.source._protected_by(protection, shown.length).keep(selection.mask)
            elif not kept.notes:
                kept = shown.keep(shown.mask_of(kept))
        held = protection.mask(kept._source.positions)
        if kept._selection is not None:
            held &= kept._selection.mask
        shown._check(
            held.sum(1) < protection.count,
            f"{name} has evicted protected entries from {{count}} heads of layer {{layer}}, in a "
            "way that cannot be undone. Have it choose with `layer.keep` or `layer.keep_top`.",
            UnsupportedError,
        )
        return kept._protected_by(None, given.length)

    # All else is the inner press's.

    @property
    def compression_ratio(self) -> float:
        """This is the ratio of `press`."""
        return self.press.compression_ratio  # type: ignore[attr-defined]

    @property
    def budget(self) -> int | None:
        """This is the budget of `press`."""
        return self.press.budget  # type: ignore[attr-defined]

    def resized(self, compression_ratio: float = 0.0, budget: int | None = None) -> Press:
        twin = copy(self)
        twin.press = self.press.resized(compression_ratio, budget)
        return twin

    @property
    def differs_from_paper(self) -> str:  # type: ignore[override]
        return self.press.differs_from_paper

    @property
    def has_finish(self) -> bool:
        return self.press.has_finish

    @property
    def has_finish_decoding(self) -> bool:
        return self.press.has_finish_decoding

    @property
    def decodes(self) -> bool:
        return self.press.decodes

    def due(self, progress: Progress) -> bool:
        return self.press.due(progress)

    @property
    def lookback(self) -> int | None:
        return self.press.lookback

    def position_ids_in_use(self, seen: int, decoding: bool) -> int | None:
        return self.press.position_ids_in_use(seen, decoding)

    @property
    def query_selector(self) -> Any:
        return self.press.query_selector

    @property
    def _stores_all_as_it_is(self) -> bool:
        is_subclass = type(self) is not ProtectedPress  # which may do more
        return not is_subclass and self.press._stores_all_as_it_is


def _shown(layer: LayerView, sections: Sections, press: Press, room: int) -> LayerView:
    """The view with these sections protected, for a press that has left `room` tokens for them."""
    length = max(1, layer.length - room)
    quota, ratio = getattr(press, "budget", None), getattr(press, "compression_ratio", None)
    if quota is None and ratio:
        quota = kept_count(length, ratio)
    writes = write_counts([layer.keys, layer.values])
    shown = layer._protected_by(Protection(sections, quota, writes), length)
    shown._check(
        shown.protected.sum(1) != shown.protected_count,
        "ProtectedPress found protected entries missing from {count} heads of layer {layer}. Use "
        "it from the context's first turn on, and put it around all other presses.",
        UnsupportedError,
    )
    return shown
