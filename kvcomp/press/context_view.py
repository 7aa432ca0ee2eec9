"""What a press sees once the whole prefill is over: one row of every layer."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from kvcomp.errors import UnsupportedError
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.press.entries import ranks
from kvcomp.press.layer_inputs import Checks, Memo
from kvcomp.press.layer_view import LayerView

Observer = Callable[[LayerView], None]


class ContextView:
    """One row of every layer, which `Press.finish` and `Press.finish_decoding` are given.

    Use it to share a budget across layers, or to run passes of your own over the cache. Shapes are
    written as for `LayerView`: H KV heads, T entries in a head, and Q queries.
    """

    def __init__(
        self,
        parts: ModelParts,
        groups: list[tuple[int, ...]],
        tokens: Tokens | None,
        template: ChatTemplate | None,
        views: Callable[[], dict[int, LayerView]],
        replay: Callable[..., dict[int, Tensor]],
        checks: Checks,
        memo: Memo | None = None,
        was_moved: bool = False,
    ) -> None:
        self._parts, self._known_tokens, self._given_template = parts, tokens, template
        self.was_moved = was_moved
        """This is true if a press has called `continue_at` on this row, after an earlier call."""
        self._views, self._replay, self._memo = views, replay, memo
        self._groups, self._checks = groups, checks  # a group is the layers of one view
        self._as_given: dict[int, tuple[LayerView, dict[str, Tensor]]] = {}
        self._next_position_id: int | None = None
        self._ids: dict[str, list[int]] = {}  # by text

    @cached_property
    def layers(self) -> dict[int, LayerView]:
        """This dict holds a view of each attention layer, by its index in the model.

        What it holds when `finish` returns is stored. These views have no queries or hidden
        states, so put what you need of those into `layer.notes` in `compress`. For a press that
        runs `in_bulk`, a view may hold several layers, and stands under its `index`.
        """
        layers = self._views()
        self._as_given = {index: (layer, dict(layer.notes)) for index, layer in layers.items()}
        return layers

    @property
    def _tokens(self) -> Tokens:
        if self._known_tokens is None:
            raise UnsupportedError("Token ids are known in a prefill, not while decoding.")
        return self._known_tokens

    @property
    def has_encoded_keys(self) -> bool:
        """This is true if a codec stores any key. Unlike `layer.encoded`, it takes no wait."""
        return any(layer._key_codes.tables for layer in self.layers.values())

    @property
    def _is_untouched(self) -> bool:
        """Whether `finish` has so far replaced no layer and no note."""
        return all(
            self.layers.get(index) is layer
            and layer.notes.keys() == notes.keys()
            and all(layer.notes[name] is note for name, note in notes.items())
            for index, (layer, notes) in self._as_given.items()
        )

    @property
    def model(self) -> Any:
        """This is the transformers model whose cache is being compressed."""
        return self._parts.root

    @property
    def complete(self) -> bool:
        """This is true once every layer has run. Only a press that `cascades` is called sooner."""
        return sum(map(len, self._groups)) == len(self._parts.layers)

    def rank(
        self, scores: Mapping[int, Tensor], priorities: Mapping[int, Tensor] | None = None
    ) -> dict[int, Tensor]:
        """Return a distinct rank for every entry of the model, as `[H, T]` for each layer.

        `scores` and `priorities` hold a tensor `[H, T]` for each layer's index. They count as in
        `LayerView.rank`: a higher rank is kept, and a tie goes to the lower layer.
        """
        layers, device = self.layers, self._parts.input_device
        for index, layer in layers.items():
            layer._check_scores(scores[index], None if priorities is None else priorities[index])

        def in_order(key: Mapping[int, Tensor]) -> Tensor:
            """Flat, from the lowest layer to the highest, which a view in bulk may skip among."""
            by_layer: dict[int, Tensor] = {}
            for index, layer in layers.items():
                own = key[index].expand_as(layer.positions).reshape(len(layer.indices), -1)
                by_layer.update(zip(layer.indices, own.to(device), strict=True))
            return torch.cat([by_layer[index] for index in sorted(by_layer)])

        reachable = None
        if not all(layer._all_reachable for layer in layers.values()):
            reachable = {index: layer.reachable for index, layer in layers.items()}
        ranked = ranks(*(in_order(x) for x in (reachable, priorities, scores) if x is not None))
        sizes = {
            i: x.positions.numel() // len(x.indices) for x in layers.values() for i in x.indices
        }
        parts = dict(
            zip(sorted(sizes), ranked.split([sizes[i] for i in sorted(sizes)]), strict=True)
        )
        return {
            index: torch.cat([parts[i] for i in x.indices])
            .view(x.positions.shape)
            .to(x.keys.device)
            for index, x in layers.items()
        }

    def keep_top(self, ranks: Mapping[int, Tensor], count: int) -> None:
        """Keep the `count` highest entries of all layers and heads together, in `layers`.

        `ranks` is what `rank` returned, with a tensor `[H, T]` for each layer.
        """
        least = sum(rank.numel() for rank in ranks.values()) - count
        for index, rank in ranks.items():
            self.layers[index] = self.layers[index].keep(rank >= least)

    def continue_at(self, position_id: int) -> None:
        """Give the next token this position id, as a press does that has re-rotated the keys.

        A layer's `positions` go on counting the original text.
        """
        self._next_position_id = position_id

    def replay(
        self,
        inputs: Tensor,
        observe: Observer,
        objective: Callable[[Tensor], Tensor] | None = None,
    ) -> dict[int, Tensor]:
        """Run ids `[Q]`, or embeddings `[Q, width]`, after the context, and then forget them.

        The cache is as `compress` left it. `observe` gets each layer, with the new entries last.
        An `objective` maps the last block's output `[Q, width]` to a number; the result then holds
        its gradient `[Q, width]` for each layer's attention output.
        """
        if not self.complete:
            raise UnsupportedError("A replay needs every layer. Wait until `context.complete`.")
        return self._replay(inputs, observe, objective)

    @property
    def token_ids(self) -> Tensor:
        """These are the ids `[tokens]` of the whole context, evicted tokens included, on the CPU.

        They are refused for a context that holds images or embeddings, and while decoding.
        """
        if ((self._tokens.spans == Span.IMAGE) | (self._tokens.ids < 0)).any():
            raise UnsupportedError(
                "This press reads the context's token ids, and images or embeddings have none. "
                "Nor have the virtual tokens of a prompt-tuning adapter."
            )
        return self._tokens.ids.to("cpu", copy=True)  # other presses read them too

    def encode(self, text: str) -> Tensor:
        """Return the ids `[tokens]` of a text, on the CPU. No special token is added."""
        if text not in self._ids:
            self._ids[text] = self._template.tokenizer.encode(text, add_special_tokens=False)
        return torch.tensor(self._ids[text], dtype=torch.long)

    @cached_property
    def prefix_length(self) -> int:
        """This many tokens of the chat template stand before the user's text."""
        if (self._tokens.spans == Span.TEMPLATE).any():
            matches = self._tokens.spans == Span.TEMPLATE
        else:
            opening = str(self._template.around_context([False])[0])
            prefix = self.encode(opening)[: len(self._tokens)]
            matches = prefix == self._tokens.ids[: len(prefix)].cpu()
        return int(matches.cumprod(0).sum())

    @property
    def suffix_ids(self) -> Tensor:
        """These ids `[tokens]` end the user's turn and open the assistant's, in the chat template.

        Without a template, they are those of a line break.
        """
        return self.encode(self._suffix)

    @cached_property
    def _suffix(self) -> str:
        return self._template.before_answer() or "\n"

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._given_template is not None:
            return self._given_template
        if not self.model.name_or_path:
            raise ValueError("This press needs a tokenizer: `with press(model, tokenizer=...)`.")
        return ChatTemplate(AutoTokenizer.from_pretrained(self.model.name_or_path))
