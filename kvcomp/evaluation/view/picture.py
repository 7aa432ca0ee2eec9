"""Pictures, darkened where their patches were evicted."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from PIL import Image, ImageOps
from torch import Tensor

from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Span, Tokens
from kvcomp.prompt.images import check_processor, patches_in

_SIZE = (448, 448)
_DIMMEST = 0.12  # the brightness of a patch that no head keeps
_FIGURE = Markup(
    '<div style="display:inline-block;max-width:100%;margin-right:6px">'
    '<img alt="{caption}" style="max-width:100%" src="data:image/png;base64,{data}">'
    "<div>{caption}</div></div>"
)


def pictures(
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
    image = ImageOps.contain(image.convert("RGB"), _SIZE)
    light = Image.fromarray(_DIMMEST + (1 - _DIMMEST) * shares)
    light = light.resize(image.size, Image.Resampling.NEAREST)
    pixels = np.asarray(image) * np.asarray(light)[..., None]
    Image.fromarray(pixels.round().astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
