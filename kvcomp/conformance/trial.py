"""What `check_press` compares: a run of a press, and what the stock model gives.

The stock model runs under eager attention and masks that are made here. By default it is a small
random Llama, so nothing is downloaded.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    DynamicLayer,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from kvcomp.cache.dense import DenseLayer
from kvcomp.integrations.adapter.attachment import attached
from kvcomp.integrations.adapter.cache import PADDING, kept_positions, ragged_layers, state_of
from kvcomp.model import caches
from kvcomp.model.calls import CACHE_KEYWORD
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Role, Span, Tokens
from kvcomp.press.base import Press

Held = dict[int, list[list[int]]]  # [layer][kv_head] -> positions
_TOLERANCE = 1e-4
# Of each eighth of a context, from its end. So a context of a few tokens has no system prompt.
_ROLES = [Role.USER] * 3 + [Role.TOOL, Role.ASSISTANT, Role.USER, Role.USER, Role.SYSTEM]
# A rule, and where and by how much it is broken. That is None if the rule holds.
Require = Callable[[str, str | None], None]

# Of the small model and its tokenizer.
SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<image>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES: dict[str, Any] = {
    "vocab_size": 256 + len(SPECIAL),
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,  # with flat attention, a wrong mask would pass
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@dataclass(frozen=True)
class Outputs:
    """Tensors `[rows, tokens, ...]`. The logits are judged, and the layers say where it began."""

    logits: Tensor
    attended: dict[int, Tensor]  # by layer: its attention module's output

    @classmethod
    def of_call(cls, parts: ModelParts, *args: Any, **kwargs: Any) -> "Outputs":
        attended = {}

        def note(module: Any, args: Any, output: Any) -> None:
            attended[module.layer_idx] = output if isinstance(output, Tensor) else output[0]

        with ExitStack() as undo:
            for module in parts.attention_modules:
                undo.enter_context(module.register_forward_hook(note))
            return cls(parts.root(*args, **kwargs).logits, attended)

    @classmethod
    def joined(cls, pieces: Sequence["Outputs"], axis: int) -> "Outputs":
        attended = {i: torch.cat([x.attended[i] for x in pieces], axis) for i in pieces[0].attended}
        return cls(torch.cat([x.logits for x in pieces], axis), attended)

    def after(self, tokens: int) -> "Outputs":
        attended = {index: x[:, tokens:] for index, x in self.attended.items()}
        return Outputs(self.logits[:, tokens:], attended)

    def of_last_row(self) -> "Outputs":
        return Outputs(self.logits[-1:], {index: x[-1:] for index, x in self.attended.items()})

    def difference(self, other: "Outputs", allowed: float = _TOLERANCE) -> str | None:
        if (size := gap(self.logits, other.logits)) <= allowed:
            return None
        gaps = {index: gap(x, other.attended[index]) for index, x in self.attended.items()}
        index = next((i for i, x in gaps.items() if x > allowed), max(gaps, key=lambda i: gaps[i]))
        return (
            f"in layer {index}, attention's outputs differ by up to {gaps[index]:.3g}, and the "
            f"logits then by up to {size:.3g}, where {allowed:g} is allowed"
        )


@dataclass
class Trial:
    """One run of a press on a batch: a prefill, and then calls that feed more tokens."""

    parts: ModelParts
    press: Press
    tokenizer: Any
    cache: Any = None

    def prefill(self, contexts: Sequence[Tensor]) -> "Trial":
        self.cache = DynamicCache(config=self.parts.decoder.config)
        rows = [self.tokens(ids) for ids in contexts]
        ids = pad_sequence(list(contexts), True, PADDING, padding_side="left")
        with attached(self.parts.root, self.press, tokenizer=self.tokenizer, prompts=rows):
            inputs = {"attention_mask": ids != PADDING, CACHE_KEYWORD: self.cache}
            self.parts.root(ids.clamp(min=0), **inputs)
        return self

    def feed(self, ids: Tensor, rows: int = 1) -> Outputs:
        with self.press(self.parts.root):
            return Outputs.of_call(self.parts, ids.expand(rows, -1), **{CACHE_KEYWORD: self.cache})

    def held(self) -> Held:
        return {index: kept_positions(self.cache, index)[0] for index in self.parts.layers}

    def stored(self) -> dict[int, DenseLayer]:
        return {index: layer.row(0) for index, layer in ragged_layers(self.cache).items()}

    def tokens(self, ids: Tensor) -> Tokens:
        """A press that needs a question gets one, after something that passes for an image."""
        roles = torch.tensor(_ROLES, dtype=torch.uint8)[
            torch.arange(len(ids)).flip(0) * 8 // len(ids)
        ]
        spans = torch.full(ids.shape, Span.TEXT, dtype=torch.uint8)
        if self.press.having("needs_question"):
            spans[len(ids) // 4 : -4], spans[-4:] = Span.IMAGE, Span.QUESTION
        return Tokens(ids.cpu(), spans, roles=roles)


def masked_outputs(
    parts: ModelParts, ids: Tensor, evictions: Sequence[tuple[int, Held]]
) -> Outputs:
    """One pass over `ids`, with no cache. After each `length`, only what was `held` is seen."""

    def mask(index: int, stock: Tensor) -> Tensor:
        heads = stock[0].repeat(len(evictions[0][1][index]), 1, 1)
        for length, held in evictions:
            for head, positions in zip(heads, held[index], strict=True):
                head[length:, sorted(set(range(length)) - set(positions))] = -torch.inf
        return heads

    return _stock_outputs(parts, mask, input_ids=ids[None], use_cache=False)


class Selected(NamedTuple):
    """What the queries of one layer read. Both are `[H, G, Q, N]`, by the entries' numbers."""

    added: Tensor  # to the logits; -inf for an entry that is not read
    is_given: Tensor  # whether that takes away the model's biased logit, for the press's product


def call_over_stored(
    parts: ModelParts, cache: Any, ids: Tensor
) -> Callable[[Mapping[int, Selected]], Outputs]:
    """One call on a stock cache that holds a copy of what a one-row ragged cache holds now.

    It is made later, when it is known what its queries select in any layers.
    """
    state, stock, held = state_of(cache), copy.copy(cache), {}
    assert state is not None
    stock.layers = [caches.copy_of(layer) for layer in cache.layers]
    for index, layer in ragged_layers(cache).items():
        held[index] = layer.row(0)
        stock.layers[index] = _AfterEviction(state.seen + int(state.press_rope_offsets))
        sides = held[index].keys[None], held[index].values[None]
        stock.layers[index].update(*layer.converted(*sides))
    new = state.totals() + torch.arange(len(ids), device=ids.device)
    types = getattr(parts.decoder.config, "layer_types", None)

    def mask(selected: Mapping[int, Selected], index: int, _: Tensor) -> Tensor:
        positions, bias = held[index].positions, held[index].bias
        keys = torch.cat([positions, new.expand(len(positions), -1)], dim=1)[:, None]
        slides = types is None or types[index] == "sliding_attention"
        window = parts.window if slides else None
        age = new[:, None] - keys
        visible = (keys >= 0) & (age >= 0) & (age < (window or 2**62))
        if (chunk_size := parts.layers[index].chunk_size) is not None:
            visible &= keys // chunk_size == new[:, None] // chunk_size
        added = 0.0 if bias is None else F.pad(bias.float(), (0, len(new)))[:, None]
        dense = torch.where(visible, added, -torch.inf)
        if index not in selected:
            return dense
        numbers = ((keys >= 0).cumsum(2) - 1).clamp(min=0)[:, None]
        own, is_given = (x.take_along_dim(numbers, dim=3) for x in selected[index])
        return (dense[:, None] * (1 + is_given) + own).flatten(0, 1)

    position_ids = (new + state.model_rope_offsets + state.press_rope_offsets)[None]
    inputs = {"input_ids": ids[None], "position_ids": position_ids, CACHE_KEYWORD: stock}
    return lambda selected: _stock_outputs(parts, partial(mask, selected), **inputs)


class _AfterEviction(DynamicLayer):
    """It reports the next position as its length, which some layers go by."""

    def __init__(self, seen: int) -> None:
        super().__init__()
        self._seen = seen

    def get_seq_length(self) -> int:
        return self._seen


def _stock_outputs(
    parts: ModelParts, mask: Callable[[int, Tensor], Tensor], **inputs: Any
) -> Outputs:
    heads = parts.decoder.config.num_attention_heads

    def replace_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        slot = parts.slot_read_by.get(module.layer_idx, module.layer_idx)
        own = mask(slot, kwargs["attention_mask"])
        return args, {**kwargs, "attention_mask": own.repeat_interleave(heads // len(own), 0)[None]}

    with ExitStack() as undo:
        undo.enter_context(parts.attention_named("eager"))
        for module in parts.attention_modules:
            undo.enter_context(module.register_forward_pre_hook(replace_mask, with_kwargs=True))
        return Outputs.of_call(parts, **inputs)


def gap(a: Tensor, b: Tensor) -> float:
    """The largest difference between their numbers. A NaN is infinitely far from anything."""
    if not a.numel():
        return 0.0
    apart = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
    return apart.masked_fill(a == b, 0).max().item()


def difference(what: str, a: Tensor, b: Tensor) -> str | None:
    if (size := gap(a, b)) <= _TOLERANCE:
        return None
    return f"{what} differ by up to {size:.3g}, where {_TOLERANCE:g} is allowed"


def first(findings: Iterable[str | None]) -> str | None:
    return next(filter(None, findings), None)


def stored_difference(index: int, a: DenseLayer, b: DenseLayer) -> str | None:
    """Between what two runs have stored of one layer."""
    where = f"in layer {index},"
    if not a.positions.equal(b.positions):
        heads = zip(a.positions.tolist(), b.positions.tolist(), strict=True)
        apart = sum(len((set(x) ^ set(y)) - {-1}) for x, y in heads)
        ours, theirs = (int((x.positions >= 0).sum()) for x in (a, b))
        return f"{where} of {ours} and {theirs} entries, {apart} are kept by only one of the two"
    if (a.bias is None) != (b.bias is None):
        return f"{where} only one of the two has a bias"
    pairs = {"keys": (a.keys, b.keys), "values": (a.values, b.values), "biases": (a.bias, b.bias)}
    present = a.positions >= 0
    return first(
        difference(f"{where} the {name}", x[present], y[present])
        for name, (x, y) in pairs.items()
        if x is not None and y is not None
    )


def tiny_llama() -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(LlamaConfig(**SIZES)).float().eval()


def tiny_tokenizer(template: str | None = TEMPLATE) -> Any:
    """One token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({text: i for i, text in enumerate(SPECIAL + alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|pad|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=template,
    )
