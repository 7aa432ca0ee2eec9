"""Tokens as shaded text."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from markupsafe import Markup
from tokenizers.decoders import DecodeStream
from torch import Tensor

from kvcomp.model.tokens import Span, Tokens

_BLOCK = Markup('<div style="white-space:pre-wrap;overflow-wrap:anywhere">{}</div>')
_PIECE = Markup(
    '<span title="{title}" style="background:rgba(255,170,0,{share:.2f});color:{ink}">{text}</span>'
)


def _shaded(text: str, share: float, title: str = "") -> Markup:
    return _PIECE.format(text=text, share=share, title=title, ink="#111" if share else "#999")


KEY = Markup(" ").join(_shaded(*x) for x in (("none", 0), ("half", 0.5), ("all of them", 1)))


def shaded_text(tokenizer: Any, tokens: Tokens, counts: Tensor, heads: int) -> Markup:
    """`counts` of the `heads` keep each token."""
    kept, shaded = counts.tolist(), []
    for text, start, stop in _pieces(tokenizer, tokens):
        count = sum(kept[start:stop]) / (stop - start)
        place = f"{start}" if stop == start + 1 else f"{start}-{stop - 1}"
        shaded.append(_shaded(text, count / heads, f"{place}: {round(count, 1):g} of {heads}"))
    return _BLOCK.format(Markup().join(shaded))


def _pieces(tokenizer: Any, tokens: Tokens) -> Iterator[tuple[str, int, int]]:
    """Text and its tokens: several where they share a character, or are no text at all."""
    ids, spans = tokens.ids.tolist(), tokens.spans.tolist()

    def kind(position: int) -> str:
        return "embedded" if ids[position] < 0 else "image" * (spans[position] == Span.IMAGE)

    for name, run in groupby(range(len(ids)), kind):
        positions = list(run)
        start, end = positions[0], positions[-1] + 1
        if name:
            yield f"[{len(positions)} {name} tokens]", start, end
            continue
        stream = DecodeStream(skip_special_tokens=False)
        for position in positions:
            if text := stream.step(tokenizer.backend_tokenizer, ids[position]):
                yield text, start, position + 1
                start = position + 1
        if start < end:  # the run ends within a character
            yield tokenizer.decode(ids[start:end]), start, end
