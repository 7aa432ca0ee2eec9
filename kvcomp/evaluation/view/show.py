"""`show_kept`: which tokens and image patches a press kept."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from markupsafe import Markup
from torch import Tensor

from kvcomp.evaluation.view.picture import pictures
from kvcomp.evaluation.view.shaded_text import KEY, shaded_text
from kvcomp.integrations.pipeline.compressed_context import CompressedContext, check_compressed
from kvcomp.integrations.pipeline.pipeline import KVPressPipeline
from kvcomp.model.identity import Identity, check_same_model
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokenizer import in_standard_form
from kvcomp.prompt.images import is_image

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


class Html(str):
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

    A notebook displays the result.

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
            pictures=pictures(parts, pipe.processor, tokens, shares, images),
            text=shaded_text(in_standard_form(pipe.tokenizer), tokens, counts, heads),
        )
        columns.append(column)
    page = _PAGE.format(
        layer="All layers" if layer is None else f"Layer {layer}",
        head="all KV heads" if head is None else f"KV head {head}",
        key=KEY,
        columns=Markup().join(columns),
    )
    return Html(page)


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
