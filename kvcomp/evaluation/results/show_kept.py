"""`show_kept`: which tokens and image patches a press kept."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from markupsafe import Markup
from PIL import Image, ImageOps
from tokenizers.decoders import DecodeStream
from torch import Tensor

from kvcomp.integrations.pipeline.compressed_context import CompressedContext, check_compressed
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.model.chat import in_standard_form
from kvcomp.model.identity import Identity, check_same_model
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.images import check_processor, is_image, patches_in

# Styles are inline, as notebooks strip style sheets. The classes keep MathJax off the text.
_PAGE = Markup(
    '<div class="tex2jax_ignore mathjax_ignore" style="background:#fff;color:#111;padding:8px;'
    'font:14px/1.6 sans-serif"><div>{layer}, {head}. Kept by {key}</div>'
    '<div style="display:flex;gap:20px">{columns}</div></div>'
)
_COLUMN = Markup(
    '<div style="flex:1;min-width:0"><div style="margin:6px 0;white-space:nowrap;overflow:hidden;'
    'text-overflow:ellipsis"><b>{name}</b> {share:.0%} kept</div>{pictures}{text}</div>'
)
_BLOCK = Markup('<div style="white-space:pre-wrap;overflow-wrap:anywhere">{}</div>')
_PIECE = Markup(
    '<span title="{title}" style="background:rgba(255,170,0,{share:.2f});color:{ink}">{text}</span>'
)
_FIGURE = Markup(
    '<div style="display:inline-block;max-width:100%;margin-right:6px">'
    '<img alt="{caption}" style="max-width:100%" src="data:image/png;base64,{data}">'
    "<div>{caption}</div></div>"
)
_KEY = {"none": 0, "half": 0.5, "all of them": 1}  # of the heads
_PICTURE_SIZE = (448, 448)
_DIMMEST = 0.12  # the brightness of a patch that no head keeps


class _Html(str):
    """Markup, which a notebook displays."""

    def _repr_html_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return f"<HTML, {len(self)} characters>"


def show_kept(
    pipe: KVPressPipeline,
    contexts: CompressedContext | Mapping[str, CompressedContext],
    *,
    layer: int | None = None,
    head: int | None = None,
    images: Any = (),
) -> str:
    """Return HTML of a context's text, with each token shaded by how many heads keep it.

    A notebook displays the result. A token that has left a sliding window counts as evicted.

    Args:
        pipe: The pipeline that compressed the contexts.
        contexts: A compressed context, or a mapping from names to contexts to show side by side.
        layer: If given, only this layer's heads count.
        head: If given, only the KV head with this index counts.
        images: The context's PIL images, in order. A context holds no pixels, so pass them to see
            which patches were evicted.
    """
    if not isinstance(pipe, KVPressPipeline):
        raise TypeError(f"The first argument is the pipeline; got {type(pipe).__name__}.")
    named = contexts if isinstance(contexts, Mapping) else {"": contexts}
    images = [images] if is_image(images) else images
    if not isinstance(images, Sequence) or not all(map(is_image, images)):
        raise TypeError("images must be the context's PIL images, in their order.")
    parts, columns = ModelParts.of(pipe.model), []
    for name, context in named.items():
        check_compressed(context)
        check_same_model(context._context.model, Identity(parts))
        tokens, (counts, heads) = context._context.prompt.tokens, _counts(context, layer, head)
        shares = counts / heads
        column = _COLUMN.format(
            name=name,
            share=float(shares.mean()),
            pictures=_pictures(parts, pipe.processor, tokens, shares, images),
            text=_shaded_text(in_standard_form(pipe.tokenizer), tokens, counts, heads),
        )
        columns.append(column)
    page = _PAGE.format(
        layer="All layers" if layer is None else f"Layer {layer}",
        head="all KV heads" if head is None else f"KV head {head}",
        key=Markup(" ").join(_shaded(text, share) for text, share in _KEY.items()),
        columns=Markup().join(columns),
    )
    return _Html(page)


def _counts(context: CompressedContext, layer: int | None, head: int | None) -> tuple[Tensor, int]:
    """`[tokens]`: how many of the chosen heads keep each. And how many were chosen."""
    counts, heads = torch.zeros(context.num_tokens), 0
    for index in context.layers if layer is None else [layer]:
        mask = context.kept_mask(index)
        if head is not None:
            if head not in range(len(mask)):
                raise IndexError(f"Layer {index} has KV heads 0 to {len(mask) - 1}; got {head!r}.")
            mask = mask[[head]]
        counts, heads = counts + mask.sum(0), heads + len(mask)
    return counts, heads


def _shaded_text(tokenizer: Any, tokens: Tokens, counts: Tensor, heads: int) -> Markup:
    """`counts` of the `heads` keep each token."""
    kept, shaded = counts.tolist(), []
    for text, start, stop in _pieces(tokenizer, tokens):
        count = sum(kept[start:stop]) / (stop - start)
        place = f"{start}" if stop == start + 1 else f"{start}-{stop - 1}"
        shaded.append(_shaded(text, count / heads, f"{place}: {round(count, 1):g} of {heads}"))
    return _BLOCK.format(Markup().join(shaded))


def _shaded(text: str, share: float, title: str = "") -> Markup:
    return _PIECE.format(text=text, share=share, title=title, ink="#111" if share else "#999")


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


def _pictures(
    parts: ModelParts, processor: Any, tokens: Tokens, shares: Tensor, images: Sequence[Any]
) -> Markup:
    """`shares` of the heads keep each of the context's `tokens`."""
    if not images:
        return Markup()
    shares = shares[tokens.spans == Span.IMAGE]
    if len(shares):
        check_processor(parts, processor)
    layouts = [patches_in(parts, processor, image) for image in images if len(shares)]
    sizes = [sum(patches.tokens.numel() for patches in layout) for layout in layouts]
    if not len(shares) or sum(sizes) != len(shares):
        raise ValueError(
            f"These images do not give the context's {len(shares)} image tokens. Pass all the "
            "images that it was compressed with, under the same processor settings."
        )
    figures = []
    for image, layout, own in zip(images, layouts, shares.split(sizes), strict=True):
        for name, places in layout:
            grid = own[places].numpy()
            caption = f"{name or 'image'}: {grid.mean():.0%} kept; evicted patches are dark"
            figures.append(_FIGURE.format(caption=caption, data=_darkened(image, grid)))
    return Markup().join(figures)


def _darkened(image: Image.Image, shares: np.ndarray) -> str:
    image = ImageOps.contain(image.convert("RGB"), _PICTURE_SIZE)
    light = Image.fromarray(_DIMMEST + (1 - _DIMMEST) * shares)
    light = light.resize(image.size, Image.Resampling.NEAREST)
    pixels = np.asarray(image) * np.asarray(light)[..., None]
    Image.fromarray(pixels.round().astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
