"""A compressed context, and the plan for one that the engine has yet to compress."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from kvcomp.cache.aging import NO_ROUNDING, AnswerRounding, reaches_into
from kvcomp.cache.host import bytes_of_entries, placed
from kvcomp.cache.layers import Layers, Slab
from kvcomp.cache.segment import held_bytes
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.position_span import PositionSpan
from kvcomp.engine.rows import PressState, Row
from kvcomp.engine.sampling import Likelihood
from kvcomp.engine.selection.index import Index, Selector, alike_layers, index_of, key_of
from kvcomp.errors import Failure, UnsupportedError
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press
from kvcomp.press.selector import SelectorPress, selecting_layers
from kvcomp.press.sharing import same_press
from kvcomp.prompt.builder import Prompt


@dataclass(frozen=True, eq=False)
class Change:
    """Whether a press has changed a row's cache at all, which the cache's size cannot tell.

    A press may edit entries and save no byte. It may also return edited entries that equal the old
    ones. Only the device knows that, and it is not asked until someone wants the answer.
    """

    is_certain: bool = False
    # Otherwise there was one if `flags[row]` is true for any of these pairs.
    flags: tuple[tuple[Tensor, int], ...] = ()

    def __or__(self, other: "Change") -> "Change":
        if self.is_certain or other.is_certain:
            return CHANGED
        return Change(flags=self.flags + other.flags) if other.flags else self

    @cached_property
    def happened(self) -> bool:
        """It may wait for the device."""
        return self.is_certain or any(bool(flags[row]) for flags, row in self.flags)


CHANGED, UNCHANGED = Change(True), Change()


@dataclass(frozen=True, eq=False)
class Context:
    """What a press kept of a prompt. It is never written, so any number of rows can read it."""

    prompt: Prompt
    stack: SegmentStack
    recurrent_states: RecurrentStates
    model_rope_offset: int  # as in `Row`
    press_rope_offset: int
    model: Mapping[str, Any]  # an `Identity`
    bits: int | None = None  # that its entries are stored in
    decoding_press_name: str | None = None  # of a press that goes on evicting while decoding
    decoding_press: Press | None = None  # that press, unless this was loaded from a file
    # By layer: how many of the tokens the next one could see, were none evicted. It is not saved.
    reachable: Mapping[int, int] = field(default_factory=dict)
    likelihood: Likelihood | None = None  # of each token but the first, if the plan asked for it
    # With a likelihood: what the cache held as each chunk attended, before the press ran.
    bytes_by_chunk: tuple[int, ...] = ()
    change: Change = CHANGED  # by its presses, and not by `bits`. It is not saved.
    answer_rounding: AnswerRounding = NO_ROUNDING
    index: Index | None = None  # if a press chooses what its queries read
    selector: SelectorPress | None = None  # that press, unless this was loaded from a file
    selector_name: str | None = None  # its class, if this was loaded from a file
    press_settings: Any = None  # as JSON, of the whole press if it held a selector
    # The most that was held on the way here: what was kept, and the turn or the chunk that was
    # being read, before a press ran. It is not saved.
    peak_bytes: int = 0

    @property
    def length(self) -> int:
        """In tokens, evicted ones included."""
        return len(self.prompt.tokens)

    @property
    def position_span(self) -> PositionSpan:
        return PositionSpan.of_row(self.new_row())

    @property
    def kept_fraction(self) -> float:
        return self.stack.entries / (self.length * self.stack.heads)

    @property
    def cache_bytes(self) -> int:
        """What it holds when it shares nothing with another context."""
        return self.stack.own_bytes + self.state_bytes + self.index_bytes

    @cached_property
    def host_bytes(self) -> int:
        """The part of `cache_bytes` that lies in host memory, or would beside a GPU."""
        if self.index is None or self.selector is None or not self.selector.on_host:
            return 0
        return bytes_of_entries(self.stack, self.index.layers)

    @property
    def index_bytes(self) -> int:
        return 0 if self.index is None else self.index.nbytes

    @property
    def uncompressed_16_bit_bytes(self) -> int:
        """Of the reachable keys and values alone: what a byte fraction is a share of."""
        slabs = ((self.stack.slab_of[i], tokens) for i, tokens in self.reachable.items())
        return sum(2 * sum(x.segment.sizes) * x.heads * tokens for x, tokens in slabs)

    @cached_property
    def state_bytes(self) -> int:
        return held_bytes(x for states in self.recurrent_states.values() for x in states.values())

    @cached_property
    def is_rounded_later(self) -> bool:
        """Whether its newest entries are rounded as an answer grows, in the row's own copy."""
        return reaches_into(self.answer_rounding, self.stack, self.length)

    def new_row(self, seed: int | None = None) -> Row:
        selector = None if self.selector is None else Selector(self.selector, self.index, seed or 0)
        return Row(
            (self.stack,),
            self.length,
            self.model_rope_offset,
            self.press_rope_offset,
            self.recurrent_states,
            press_state=PressState(self.answer_rounding, self.bits, self.length, selector=selector),
        )

    def index_serves(self, press: SelectorPress) -> bool:
        """Whether the press is its own selector, perhaps at a size that has the same index."""
        return (
            self.index is not None
            and not self.index.has_tables
            and same_press(self.selector, press, press._declares("takes_any_size"))
            and press.page_size_for(self.length) == self.index.page_size
        )

    def selected_by(
        self, press: SelectorPress, parts: ModelParts, in_16_bits: bool = False
    ) -> "Context":
        """With a new index unless its own serves. The entries must lie on the model's devices."""
        if self.index is not None and self.index_serves(press):
            return replace(self, index=replace(self.index, made_by=key_of(press)), selector=press)
        stack, were_moved = self.stack.copied_out(), self.press_rope_offset != 0
        index = index_of(press, parts, [stack], self.length, were_moved, in_16_bits)
        return replace(self, stack=placed_for(press, parts, stack), index=index, selector=press)

    def emptied(self, parts: ModelParts) -> "Context":
        """With no token, for a question that follows none. Its presses still act on the answer."""
        slabs = (Slab(own, x.newest(0)) for own, x in self.stack.copied_out().layers.slabs)
        empty = replace(
            self,
            prompt=replace(self.prompt, tokens=self.prompt.tokens.cut(0, 0)),
            stack=SegmentStack(Layers(slabs)),
            recurrent_states={},
            press_rope_offset=0,
            reachable={},
            index=None,
        )
        return empty if self.selector is None else empty.selected_by(self.selector, parts)

    def on_devices_of(self, parts: ModelParts) -> "Context":
        """Itself, unless it was loaded from a file or made on another device.

        Under a selector with `on_host`, the entries go to host memory, or stay there.
        """
        stack = placed_for(self.selector, parts, self.stack)
        index = self._index_on_devices_of(parts, stack)
        if stack is self.stack and index is self.index:
            return self
        states = {
            layer: {name: state.to(parts.device(layer)) for name, state in own.items()}
            for layer, own in self.recurrent_states.items()
        }
        return replace(self, stack=stack, index=index, recurrent_states=states)

    def for_prefill(self, parts: ModelParts) -> "Context":
        """With all entries on the model's devices, for a call that reads them all."""
        context = self.on_devices_of(parts)
        stack = placed(context.stack, parts.device)
        return context if stack is context.stack else replace(context, stack=stack)

    def _index_on_devices_of(self, parts: ModelParts, stack: SegmentStack) -> Index | None:
        """It is made again if the model's layers are spread over other devices than they were."""
        if (index := self.index) is None or self.selector is None:
            return index
        if [part.layers for part in index.parts] != alike_layers(self.selector, parts):
            halved = any(any(part.halved) for part in index.parts)
            were_moved = self.press_rope_offset != 0
            return index_of(self.selector, parts, [stack], self.length, were_moved, halved)
        moved = []
        for part in index.parts:
            device = parts.device(part.layers[0])
            if any(x.device != device for x in (*part.lines.values(), *part.tables.values())):
                lines = {name: x.to(device) for name, x in part.lines.items()}
                tables = {name: x.to(device) for name, x in part.tables.items()}
                part = replace(part, lines=lines, tables=tables)
            moved.append(part)
        return index if tuple(moved) == index.parts else replace(index, parts=tuple(moved))


def placed_for(press: SelectorPress | None, parts: ModelParts, stack: SegmentStack) -> SegmentStack:
    """On the model's devices, but for the entries that the selector wants in host memory."""
    on_host = selecting_layers(press, parts) if press is not None and press.on_host else ()
    return placed(stack, parts.device, on_host)


@dataclass(eq=False)
class PlannedContext:
    """A context that is compressed when a request first needs it, and freed with its last request.

    Plans that hold the same `Prompt` object share one prefill.
    """

    prompt: Prompt
    press: Press | None = None
    bits: int | None = None
    chunk_size: int | None = None
    template: ChatTemplate | None = None  # for a press that replays the context
    seed: int | None = None  # of torch's own generators, while the press runs
    # With a past, `prompt` is a conversation's turn that follows it. A decoding press then evicts
    # as it does while decoding. Any other runs over all that has been said, if `recompress` is set.
    past: "Context | PlannedContext | None" = None
    recompress: bool = False
    in_16_bits: bool = False  # a float32 model's context is stored as one in half precision is
    # Called with the compressed context. It may raise, or give a press to compress it again with.
    review: Callable[[Context], Press | None] | None = None
    # Whether each token is also scored as it is read. With chunks, it sees the earlier chunks as
    # the press has left them, and a decoding press runs after each chunk but the first.
    scores_tokens: bool = False
    # One more token to score, which is not fed. So the prompt may take all the model's positions.
    next_token: int | None = None
    top_tokens: int | None = None  # of a prompt that is scored, as in `Request`
    # For showing progress. It is called once the host has done the press's work, which may be long
    # before a shared call ends, and perhaps again later. It must not wait for the device.
    on_compressed: Callable[[], None] | None = None

    # The engine's own.
    outcome: Context | Failure | None = field(default=None, init=False)
    may_share: bool = field(default=True, init=False)  # until sharing a prefill has failed
    has_shared: bool = field(default=False, init=False)
    length: int = field(init=False)
    position_span: PositionSpan = field(init=False)  # as far as the press's size foretells it
    is_turn: bool = field(init=False)  # `past` is let go once the turn is compressed

    def __post_init__(self) -> None:
        self.is_turn = self.past is not None
        self.length = len(self.prompt.tokens) + (0 if self.past is None else self.past.length)
        if self.press is None or self.press.decodes:
            self.recompress = False
        elif self.is_turn and not self.recompress:
            self.press = None
        count, press = len(self.prompt.tokens), self.press
        if self.scores_tokens and press is not None and press.query_selector is not None:
            raise UnsupportedError(
                f"{type(press.query_selector).__name__} chooses what questions and answers read. "
                "A text that is scored as it is read is all prefill, so the press would have no "
                "effect. Score a continuation of a context instead."
            )
        if self.past is None:
            self.position_span = PositionSpan().after_prompt(
                count, press, self.chunk_size, self.scores_tokens
            )
        else:
            self.position_span = self.past.position_span.after_turn(
                count, press, decoding=not self.recompress
            )

    @property
    def is_fed_as_it_fits(self) -> bool:
        """A turn may be longer than the model's limit, if the press takes position ids back."""
        if not self.is_turn or self.press is None:
            return False
        return self.press.position_ids_in_use(self.length, not self.recompress) is not None


def outcome_of(context: Context | PlannedContext) -> Context | Failure | None:
    """None while it is not compressed."""
    return context.outcome if isinstance(context, PlannedContext) else context
