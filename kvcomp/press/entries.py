"""The entries that a press sees, and the ways to choose among them and change them.

`keep` returns only a mask over its view at first, a `Selection`. Most such views are just stored:
a sweep stores the mask, and a single press packs the entries straight from the source. Copying
would also wait for a GPU, to learn how long the heads are. So it happens only when a press reads
the narrower view.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from operator import itemgetter, or_
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.cache import dense
from kvcomp.cache.codecs import CODECS_BY_HEAD, Codec
from kvcomp.cache.coding import NO_CODES, Codes
from kvcomp.cache.transfer import marked, upload
from kvcomp.errors import UnsupportedError
from kvcomp.model.projections import LatentEditError
from kvcomp.press.gradients import in_calls_mode, stored_by
from kvcomp.press.layer_inputs import Check, LayerInputs
from kvcomp.press.roles import Protection

View = TypeVar("View", bound="Entries")
_SAME_AFTER_KEEP = ("index", "length", "heads", "_inputs", "_rows", "_channels", "_protection")


@dataclass(frozen=True, eq=False)
class Selection:
    source: Any  # the view that it selects from
    mask: Tensor  # [H, T]; it marks no empty slot
    lengths: tuple[int, ...] | None  # what it marks in each head, if the host knows


@dataclass(frozen=True, eq=False)
class Entries:
    """The half of `LayerView` that is stored: H KV heads of T entries, in position order.

    After an eviction, heads may differ in length. The shorter ones then begin with empty slots,
    at position -1. `score` never sees those.
    """

    index: int
    """The index of the layer in the model. In bulk, it is the first of `indices`."""
    keys: Tensor = field(repr=False)
    """The keys `[H, T, D]`, after RoPE."""
    values: Tensor = field(repr=False)
    """The values `[H, T, D]`."""
    positions: Tensor = field(repr=False)
    """Each entry's position `[H, T]` in the original text. An empty slot has -1."""
    length: int
    """The number of tokens that a ratio is a share of: by default all seen, less the protected."""
    heads: slice
    """Which of the layer's KV heads this view holds, as a slice. In bulk, that is of each layer."""
    notes: dict[str, Tensor] = field(repr=False)
    """A press's own numbers `[H, T]` by name, which are stored and evicted with the entries.

    An entry that arrived after a note was written has NaN there.
    """
    _inputs: LayerInputs = field(repr=False)
    _rows: slice = field(default_factory=lambda: slice(None), repr=False)  # of the queries
    _channels: Tensor | None = field(default=None, repr=False)
    # Its `positions`, if the host knows that they hold no empty slot. That saves asking the device.
    _even_positions: Tensor | None = field(default=None, repr=False)
    # Likewise, if it knows that each head has all positions so far.
    _whole_positions: Tensor | None = field(default=None, repr=False)
    # The keys and values that this view had when it was last known to hold the model's own.
    _unedited: "_Snapshot | None" = field(default=None, repr=False)
    _bias: Tensor | None = field(default=None, repr=False)
    _key_codes: Codes = field(default=NO_CODES, repr=False)
    _value_codes: Codes = field(default=NO_CODES, repr=False)
    _protection: Protection | None = field(default=None, repr=False)
    # Set on what `keep` returns, until its entries are read. No field, so `replace` drops it.
    _selection: ClassVar[Selection | None] = None

    @property
    def indices(self) -> tuple[int, ...]:
        """The index of each layer whose heads this view holds, in their order.

        There is more than one only for a press that runs `in_bulk`. A layer is then listed once
        for each row, and `tensor.view(len(layer.indices), -1)` has a line for each.
        """
        return self._inputs.layers * len(self._inputs.rows)

    @property
    def bias(self) -> Tensor:
        """The number `[H, T]` that is added to each entry's logit, after the scale and the cap."""
        if self._bias is None:
            return torch.zeros_like(self.positions, dtype=torch.float32)
        return self._bias.clone()

    @property
    def encoded(self) -> Tensor:
        """A mask `[H, T]` of the entries whose key or value a codec has rounded."""
        keys = self._key_codes.table_numbers(self._stored_keys)
        values = self._value_codes.table_numbers(self.values)
        return (keys.maximum(values) >= 0) & (self.positions >= 0)

    @property
    def seen(self) -> int:
        """The number of tokens so far, evicted ones included. It is the next token's position."""
        return self._inputs.seen

    @property
    def reachable(self) -> Tensor:
        """A mask `[H, T]` of the entries that the next token can see.

        Empty slots are not reachable, and nor are the entries that a sliding window has left.
        """
        return self.positions >= self._inputs.rule.oldest_visible(self.seen)

    @property
    def protected(self) -> Tensor:
        """A mask `[H, T]` of what a [`ProtectedPress`][kvcomp.ProtectedPress] around this protects.

        `keep` and `keep_top` keep these entries beside those that the press chooses, `rank` puts
        them last, and `edit` leaves them as they are. So most presses need not look at this.
        """
        if self._protection is None:
            return torch.zeros_like(self.positions, dtype=torch.bool)
        return self._protection.mask(self.positions)

    @property
    def protected_count(self) -> int:
        """Each head has this many `protected` entries. The press's size leaves them out."""
        return 0 if self._protection is None else self._protection.count

    @property
    def evictable(self) -> Tensor:
        """A mask `[H, T]` of the entries to choose among: `reachable`, and not `protected`."""
        return self.reachable if self._protection is None else self.reachable & ~self.protected

    def fits_in(self, count: int) -> bool:
        """Return whether no head has more than `count` entries beside the `protected` ones."""
        return self.positions.shape[1] - self.protected_count <= count

    @property
    def entries_per_head(self) -> int:
        """A head holds this many entries on average, rounded down.

        If heads may differ in length, it waits for a GPU.
        """
        if self._is_even:
            return self.positions.shape[1]
        return int((self.positions >= 0).sum()) // len(self.positions)

    @property
    def is_edited(self) -> bool:
        """This is false if the entries are known to be the model's own, with no wait for a GPU.

        `edit`, `encode`, `extend` and a write in place make it true, whatever numbers they leave.
        """
        if self._selection is not None:
            return self._source.is_edited
        known = self._unedited
        if known is None or known.keys is not self.keys or known.values is not self.values:
            return True
        return known.versions != write_counts([self.keys, self.values])

    @property
    def _is_even(self) -> bool:
        return self._even_positions is self.positions

    @property
    def _all_reachable(self) -> bool:
        return self._is_even and self._inputs.rule.oldest_visible(self.seen) == 0

    @property
    def _all_evictable(self) -> bool:
        return self._protection is None and self._all_reachable

    @property
    def _is_whole(self) -> bool:
        """Whether the host knows that each entry's slot is its position."""
        return self._whole_positions is self.positions

    @property
    def _own_heads(self) -> slice:
        """Among those of `_inputs`."""
        return self.heads if self._inputs.members == 1 else slice(None)

    def _check(self, faults: Tensor, message: str, kind: type[Exception] = ValueError) -> None:
        """Raise the message if `faults` `[H, ...]` marks anything: on a GPU, after the call."""
        inputs, rows = self._inputs, tuple(row.key for row in self._inputs.rows)
        counts = faults.reshape(inputs.members, -1).sum(1)
        inputs.checks.add(Check(counts, rows, inputs.layers, message, kind))

    def _check_is_one_layer(self, what: str) -> None:
        if self._inputs.members > 1:
            raise UnsupportedError(
                f"{what} is for one layer of one row, and this view holds several. "
                "Take `in_bulk = True` off the press."
            )

    def edges(self, first: int = 0, last: int = 0) -> Tensor:
        """Return priorities `[H, T]` that protect the `first` and the `last` entries of each head.

        If they do not all fit, the first are preferred, and then the newest of the last.
        """
        slots = (self.positions >= 0).cumsum(1)  # from 1
        priorities = torch.where(slots > slots[:, -1:] - last, slots, 0)
        priorities = torch.where(slots <= first, 2**31 - slots, priorities)
        return priorities.masked_fill(self.positions < 0, 0)

    def rank(self, scores: Tensor, priorities: Tensor | None = None) -> Tensor:
        """Turn scores `[H, T]` into distinct ranks `[H, T]` across all heads. Higher is kept.

        Entries that are not `evictable` come last. Among the others, the `priorities` `[H, T]`
        count first, and then the scores. A tie goes to the lower head and the earlier position. On
        a CPU, a NaN that would decide a rank is an error. On a GPU it is not looked for, as that
        would take a wait. In bulk, each layer is ranked by itself.
        """
        self._check_scores(scores, priorities)
        evictable = None if self._all_evictable else self.evictable
        given = [key for key in (evictable, priorities, scores) if key is not None]
        keys = [key.expand_as(self.positions).reshape(self._inputs.members, -1) for key in given]
        return self._sorted(ranks, *keys).view_as(self.positions)

    def _check_scores(self, scores: Tensor, priorities: Tensor | None) -> None:
        self._check_shape("The scores", scores, " Reduce them over query heads, as by .sum(1).")
        if priorities is not None:
            self._check_shape("The priorities", priorities)
        if not (scores.is_cpu and scores.isnan().any()):
            return
        unprotected = True if priorities is None else priorities == 0
        if (scores.isnan() & self.evictable & unprotected).any():
            raise ValueError(
                f"rank() was given NaN scores in layer {self.index}. If they come from a note, "
                "which is NaN for the entries that arrived after it was written, use "
                "note.nan_to_num(0)."
            )

    def _check_shape(self, name: str, tensor: Tensor, advice: str = "") -> None:
        shape = self.positions.shape
        sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.ndim > 2 or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(
                f"{name} in layer {self.index} must have shape [kv_heads, tokens] = {list(shape)}; "
                f"got {list(tensor.shape)}.{advice if tensor.ndim > 2 else ''}"
            )

    def _check_notes(self) -> None:
        for name, note in self.notes.items():
            if note.shape != self.positions.shape:
                raise ValueError(
                    f"The note {name!r} in layer {self.index} has shape {list(note.shape)}, but "
                    f"its view has {list(self.positions.shape)}. Write a note of all entries "
                    "before you call keep or keep_top."
                )

    def top(self, ranks: Tensor, count: int | Tensor) -> Tensor:
        """Return a mask `[H, T]` of each head's `count` highest `ranks`, which are `[H, T]`.

        `count` is one number for all heads, or a tensor `[H]`.
        """
        return self._sorted(_places, ranks) < _by_head(count, ranks.device)

    def keep_top(self: View, ranks: Tensor, count: int | Tensor) -> View:
        """Return the view that keeps each head's `count` highest `ranks`, which are `[H, T]`.

        `count` is one number for all heads, or a tensor `[H]`.
        """
        heads, slots = self.positions.shape
        is_known = isinstance(count, int) and self._is_even and ranks.shape == (heads, slots)
        if self._protection is None:
            mask = self.top(ranks, count)
        else:
            self._check_shape("The ranks", ranks)
            protected, is_known = self.protected, is_known and self._protection.is_in_every_head
            places = self._sorted(_places, ranks.expand(heads, slots), ~protected)
            mask = (places < _by_head(count, ranks.device)) | protected
        if not is_known:
            return self._selected(self._checked_mask(mask, "keep_top()"))
        return self._selected(
            mask, (min(max(int(count), 0) + self.protected_count, slots),) * heads
        )

    def keep(self: View, mask: Tensor) -> View:
        """Return the view that keeps the entries that a boolean mask `[H, T]` or `[T]` marks."""
        checked, lengths = self._checked_mask(mask, "keep()"), None
        if self._protection is not None:
            members = self._inputs.members
            checked = self._protection.added_to(checked, self.protected, self.evictable, members)
        elif mask.is_cpu and mask.ndim == 1 and self._is_even:
            lengths = (int(mask.sum()),) * len(checked)
        return self._selected(checked, lengths)

    def keep_sections(self: View, *sections: tuple[int, int]) -> View:
        """Return the view that keeps, for each `(start, stop)`, the positions from `start` up to
        `stop`. If nothing has been evicted, this saves the wait for a GPU that a mask would take.
        """
        positions = torch.arange(self.seen, device="cpu") if self._is_whole else self.positions
        masks = [(positions >= start) & (positions < stop) for start, stop in sections or [(0, 0)]]
        return self._part(reduce(or_, masks))

    def _part(self: View, mask: Tensor) -> View:
        """As `keep`, but for a press to look at: it gains no protected entry."""
        if self._protection is None:
            return self.keep(mask)
        part = self._protected_by(None, self.length).keep(mask)
        return part._protected_by(self._protection.of_part(), self.length)

    def _protected_by(self: View, protection: Protection | None, length: int) -> View:
        """The same entries and the same dict of notes. A `Selection` stays one."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _protection=protection, length=length)
        if (selection := self._selection) is not None:
            source = selection.source._protected_by(protection, length)
            vars(view)["_selection"] = replace(selection, source=source)
        return view

    def take(self: View, slots: Tensor) -> View:
        """Return the view of the entries at the `slots` `[H, N]`, which index its `[H, T]`.

        It is `keep` without a pass over the entries that are left out. Each head's slots must
        rise, and a head with fewer than N begins with -1.
        """
        earlier, later = slots[:, :-1], slots[:, 1:]
        message = "take() needs slots that rise in each head; in layer {layer}, {count} do not."
        self._check(later < earlier + (earlier >= 0), message)
        place = torch.arange(len(slots), device=slots.device)[:, None], slots.clamp(min=0)
        view = self._each_entry(itemgetter(place))
        positions = view.positions.masked_fill(slots < 0, -1)
        protection = self._protection and self._protection.of_part()
        return replace(view, positions=positions, _protection=protection)

    @in_calls_mode
    def _selected(self: View, mask: Tensor, lengths: tuple[int, ...] | None = None) -> View:
        self._check_notes()
        if self.is_edited:  # the tensors may be a press's own, which it is free to write to again
            return self._copied(Selection(self, mask, lengths))
        source = replace(self, notes={name: note.clone() for name, note in self.notes.items()})
        view = object.__new__(type(self))
        vars(view).update({name: getattr(self, name) for name in _SAME_AFTER_KEEP})
        vars(view)["_selection"] = Selection(source, mask, lengths)
        return view

    @in_calls_mode
    def _copied(self: View, selection: Selection) -> View:
        mask, shape = selection.mask, self.positions.shape
        lengths = selection.lengths or mask.sum(1).tolist()
        slots, longest, filled = marked(mask.flatten(), sum(lengths)), max(lengths), None
        if min(lengths) < longest:  # a shorter head begins with copies of its first slot
            filled = torch.arange(longest, device=mask.device) >= longest - mask.sum(1)[:, None]
            firsts = torch.arange(0, mask.numel(), shape[1], device=mask.device)
            slots = firsts[:, None].expand_as(filled).masked_scatter(filled, slots).flatten()
        view = self._each_entry(
            lambda x: x.flatten(0, 1).index_select(0, slots).unflatten(0, (shape[0], longest))
        )
        if filled is None:
            return replace(view, _even_positions=view.positions)
        return replace(view, positions=view.positions.masked_fill(~filled, -1))

    def _checked_mask(self, mask: Tensor, taker: str) -> Tensor:
        """A copy `[H, T]`, without the empty slots."""
        shape = self.positions.shape
        if mask.dtype != torch.bool or mask.shape not in (shape, shape[1:]):
            raise ValueError(
                f"{taker} takes a boolean mask of shape {list(shape)}; "
                f"got {mask.dtype} of shape {list(mask.shape)}."
            )
        mask = upload(mask, self.positions.device, torch.bool).expand(shape)
        return mask.clone() if self._is_even else mask & (self.positions >= 0)

    def mask_of(self, other: "Entries") -> Tensor:
        """Return a mask `[H, T]` of the entries of this view that a narrower view still has."""
        if (selection := other._selection_of(self)) is not None:
            return selection.mask.clone()
        held = F.pad(other.positions, (0, 1), value=2**62).contiguous()  # so every search ends
        found = held.gather(1, torch.searchsorted(held, self.positions.contiguous()))
        return (found == self.positions) & (self.positions >= 0)

    def _selection_of(self, whole: "Entries") -> Selection | None:
        """This view as a mask over `whole`, where that is known with no look at the positions."""
        if self._selection is not None:
            return self._selection if self._selection.source.positions is whole.positions else None
        if self.positions is whole.positions and self._is_even:
            heads, slots = self.positions.shape
            everything = torch.ones_like(self.positions, dtype=torch.bool)
            return Selection(self, everything, (slots,) * heads)
        return None

    @property
    def _source(self: View) -> View:
        """The view that holds the tensors: this one, unless it is still only a selection."""
        return self if self._selection is None else self._selection.source

    def edit(
        self: View,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> View:
        """Return the view with other keys or values `[H, T, D]`, or another logit bias `[H, T]`.

        The bias replaces any earlier one, and is not added to it. A bias in float16 or bfloat16 is
        stored in that dtype, and any other in float32. An encoded entry whose key or value is
        edited loses that code, so edit first and encode last. `protected` entries stay as they are,
        unless `keys` is the very tensor that `rotated_keys` has returned.
        """
        if bias is not None:
            is_half = bias.dtype in (torch.float16, torch.bfloat16)
            bias = bias.to(self.keys.device, bias.dtype if is_half else torch.float32)
        changes = {"keys": (keys, self.keys), "values": (values, self.values)}
        for name, (new, old) in (changes | {"bias": (bias, self.positions)}).items():
            if new is None:
                continue
            rule = f"must be finite and of shape {list(old.shape)}; got"
            if new.shape != old.shape:
                raise ValueError(f"New {name} in layer {self.index} {rule} {list(new.shape)}.")
            message = f"New {name} in layer {{layer}} {rule} {{count}} NaN or infinite."
            self._check(~new.isfinite(), message)
        edited = replace(
            self,
            keys=self.keys if keys is None else stored_by(self, keys.to(self.keys), self.keys),
            values=self.values
            if values is None
            else stored_by(self, values.to(self.values), self.values),
            notes=dict(self.notes),
            _bias=self._bias if bias is None else stored_by(self, bias),
            _channels=self._channels if keys is None else None,
            _unedited=self._unedited if bias is None else None,
        )
        return edited if self._protection is None else self._spared_in(edited, keys)

    @in_calls_mode
    def _spared_in(self: View, edited: View, new_keys: Tensor | None) -> View:
        """The `edited` view, with the protected entries as this one has them."""
        assert self._protection is not None
        protected, keys, values, bias = self.protected, edited.keys, edited.values, edited._bias
        if new_keys is not None and new_keys is not self._protection.rotated_keys:
            keys, self._protection.spared_keys = self.keys.where(protected[..., None], keys), True
        if values is not self.values:
            values = self.values.where(protected[..., None], values)
        if bias is not None and bias is not self._bias:
            bias = self.bias.to(bias.dtype).where(protected, bias)
        return replace(edited, keys=keys, values=values, _bias=bias)

    @in_calls_mode
    def encode(
        self: View,
        keys: Codec | None = None,
        values: Codec | None = None,
        where: Tensor | None = None,
    ) -> View:
        """Return the view whose keys, values or both are stored by a codec.

        The boolean mask `where`, `[H, T]` or `[T]`, chooses the entries. By default all are chosen.
        The new view's `keys` and `values` are the decoded ones, as attention will read them. No
        entry is rounded twice: one that has these codes keeps them, and another codec is refused.
        """
        if self._inputs.rule.latent is not None:
            raise LatentEditError("encodes keys and values apart")
        chosen = self.positions >= 0 if where is None else self._checked_mask(where, "where=")
        view = replace(self, notes=dict(self.notes), _unedited=None)
        if keys is not None:
            codes, decoded = self._key_codes.extended(
                keys, self.keys, self.positions, chosen, f"keys in layer {self.index}",
                self._check, self._channels,
            )  # fmt: skip
            view = replace(view, keys=decoded, _key_codes=codes)
        if values is not None:
            codes, decoded = self._value_codes.extended(
                values, self.values, self.positions, chosen, f"values in layer {self.index}",
                self._check,
            )  # fmt: skip
            view = replace(view, values=decoded, _value_codes=codes)
        for table in (*view._key_codes.tables, *view._value_codes.tables):
            if table.coding.tables and type(table.coding.codec) not in CODECS_BY_HEAD:
                self._check_is_one_layer("A codec with tables of its own")
        return view

    @in_calls_mode
    def keep_channels(self: View, mask: Tensor) -> View:
        """Return the view whose keys are stored with only the channels that a mask `[H, D]` marks.

        Every head must keep equally many channels.
        """
        self._check_is_one_layer("keep_channels()")
        counts = mask.sum(1)
        message = "keep_channels() takes a mask with equally many channels in each head."
        self._check(counts != counts[:1], message)
        narrowed = self._protected_by(None, self.length).edit(keys=self.keys * mask[:, None])
        return replace(narrowed, _channels=mask, _protection=self._protection)

    def extend(self: View, keys: Tensor, values: Tensor) -> View:
        """Return the view with `M` entries of the press's own added to each head.

        Their `keys` and `values` are `[H, M, D]`. They are listed at the last token's position.
        """
        return self._extended(stored_by(self, keys), stored_by(self, values))

    @in_calls_mode
    def _extended(self: View, keys: Tensor, values: Tensor) -> View:
        added, room = self.positions.new_full(keys.shape[:2], self.seen - 1), (0, keys.shape[1])
        return replace(
            self,
            keys=torch.cat([self.keys, keys], dim=1),
            values=torch.cat([self.values, values], dim=1),
            positions=torch.cat([self.positions, added], dim=1),
            notes={k: torch.cat([x, added * torch.nan], dim=1) for k, x in self.notes.items()},
            _channels=None,
            _bias=None if self._bias is None else F.pad(self._bias, room),
            _key_codes=self._key_codes.each_entry(lambda x: F.pad(x, room, value=-1)),
            _value_codes=self._value_codes.each_entry(lambda x: F.pad(x, room, value=-1)),
        )

    def with_length(self: View, length: int) -> View:
        """Return the same entries, for a press whose ratio is to be a share of `length`."""
        return replace(self, length=length, notes=dict(self.notes))

    def even_parts(self: View) -> Iterator[tuple[tuple[slice, slice], View]]:
        """Yield pairs `(place, view)` of views that have no empty slot.

        That is the whole view if it has none, and otherwise one view for each head. `place` is the
        index of that part in a tensor `[H, T]`.
        """
        empty = [] if self._is_even else (self.positions < 0).sum(1).tolist()
        if not any(empty) and self.positions.numel():
            yield (slice(None), slice(None)), self
            return
        per_layer = len(empty) // self._inputs.members
        for head, count in enumerate(empty):
            member, own = divmod(head, per_layer)
            if own == 0:
                inputs = self._inputs.member(member, slice(head, head + per_layer))
            place, own = (slice(head, head + 1), slice(count, None)), self.heads.start + own
            if count < self.positions.shape[1]:
                yield (
                    place,
                    replace(
                        self._each_entry(itemgetter(place)),
                        index=inputs.layers[0],
                        heads=slice(own, own + 1),
                        _inputs=inputs,
                        _channels=None,
                    ),
                )

    @in_calls_mode
    def _each_entry(self: View, change: Callable[[Tensor], Tensor]) -> View:
        view = replace(
            self,
            keys=change(self.keys),
            values=change(self.values),
            positions=change(self.positions),
            notes={name: change(note) for name, note in self.notes.items()},
            _even_positions=None,
            _whole_positions=None,
            _unedited=None,
            _bias=None if self._bias is None else change(self._bias),
            _key_codes=self._key_codes.each_entry(change),
            _value_codes=self._value_codes.each_entry(change),
        )
        return view if self.is_edited else view._marked_unedited()

    def _marked_unedited(self: View) -> View:
        return replace(
            self,
            _unedited=_Snapshot(self.keys, self.values, write_counts([self.keys, self.values])),
        )

    def _sorted(self, sort: Callable[..., Tensor], *keys: Tensor) -> Tensor:
        return sort(*keys) if self._inputs.memo is None else self._inputs.memo.sorted(sort, *keys)

    @property
    def _stored_keys(self) -> Tensor:
        """Under latent attention the keys end in the values, which are stored only once."""
        if self._inputs.rule.latent is None:
            return self.keys
        return self.keys[..., : -self.values.shape[2]]

    def _check_is_latent(self) -> None:
        in_keys = self.keys[..., -self.values.shape[2] :]
        rounding = 4 * torch.finfo(self.values.dtype).eps * self.values.norm(dim=-1)
        if self._channels is not None or ((in_keys - self.values).norm(dim=-1) > rounding).any():
            raise LatentEditError("changes keys and values apart")

    def _kept(self) -> dense.KeptEntries:
        """What is to be stored: the view's entries, but for those that a window has left."""
        source, keep_mask, lengths = self._source, None, None
        if self._selection is not None:
            keep_mask, lengths = self._selection.mask, self._selection.lengths
        if not source._all_reachable:
            lengths = None
            if keep_mask is None and source._is_whole:
                left_behind = self._inputs.rule.oldest_visible(self.seen)
                lengths = (self.seen - left_behind,) * len(source.keys)
            keep_mask = source.reachable if keep_mask is None else keep_mask & source.reachable
        if self._inputs.rule.latent is not None and source.is_edited:
            source._check_is_latent()
        layer = dense.DenseLayer(
            source._stored_keys, source.values, source.positions, source._bias, source.notes,
            source._key_codes, source._value_codes, source._channels,
        )  # fmt: skip
        inputs = self._inputs
        return dense.KeptEntries(
            layer, keep_mask, lengths, inputs.layers, len(inputs.rows), self.seen
        )


class _CopiedOnUse:
    """Stands for a field that a view lacks for as long as it is only a `Selection`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, view: Any, owner: type) -> Any:
        if view is None:
            return self
        selection = view._selection
        vars(view).update(vars(selection.source._copied(selection)), _selection=None)
        return vars(view)[self._name]


# A view that is only a `Selection` has none of these fields. Python then finds the class's
# attribute, which copies the entries and fills them in.
for _name in {x.name for x in fields(Entries)}.difference(_SAME_AFTER_KEEP):
    setattr(Entries, _name, _CopiedOnUse(_name))


class _Snapshot(NamedTuple):
    keys: Tensor
    values: Tensor
    versions: list[int]


def write_counts(tensors: list[Tensor]) -> list[int]:
    """torch counts the writes to a tensor and to its views, except in inference mode."""
    return [0 if x.is_inference() else x._version for x in tensors]


def _by_head(count: int | Tensor, device: torch.device) -> int | Tensor:
    if isinstance(count, int):
        return count
    count = torch.as_tensor(count)
    return upload(count, device, count.dtype).view(-1, 1)


def _places(ranks: Tensor, counted: Tensor | None = None) -> Tensor:
    """Each entry's place in its head, from 0 for the highest, among all or the `counted` ones."""
    order = ranks.argsort(dim=1, descending=True, stable=True)
    if counted is None:
        places = torch.arange(ranks.shape[1], device=ranks.device).expand_as(ranks)
    else:
        places = counted.gather(1, order).cumsum(1) - 1
    return torch.empty_like(order).scatter_(1, order, places)


def ranks(*keys: Tensor) -> Tensor:
    """Distinct ranks along the last axis: by the first key, then the second, and so on. At last,
    the earlier wins.
    """
    places = torch.arange(keys[0].shape[-1], device=keys[0].device).expand_as(keys[0])
    order = places.flip(-1)
    for key in reversed(keys):
        # A CPU saves time by skipping a key that is the same throughout. A GPU would have to wait.
        if not key.is_cpu or (key != key[..., :1]).any():
            order = order.gather(-1, key.gather(-1, order).argsort(stable=True))
    return torch.empty_like(order).scatter_(-1, order, places)
