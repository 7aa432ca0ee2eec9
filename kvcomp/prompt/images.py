"""Images, through the model's own processor."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.model.calls import TOKEN_TYPE_KEYWORDS
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import Patches, Span, Tokens, patches_of


def is_image(segment: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # whoever holds an image has imported it
    return pillow is not None and isinstance(segment, pillow.Image)


def check_processor(parts: ModelParts, processor: Any) -> None:
    if not parts.visual_ids:
        raise ValueError(f"The context holds an image, but {type(parts.root).__name__} takes none.")
    if not isinstance(getattr(processor, "image_token", None), str):
        raise ValueError(
            "The context holds an image, but the pipeline has no processor for it. Pass "
            "`processor=AutoProcessor.from_pretrained(...)` to `pipeline`."
        )


def tokens_of(parts: ModelParts, processor: Any, image: Any) -> Tokens:
    """The tokens that the processor puts in place of one image."""
    ids = _process(processor, [[image]])["input_ids"][0]
    tokens = Tokens.of_model_input(ids, parts.visual_ids)
    tokens.spans[tokens.spans != Span.IMAGE] = Span.TEMPLATE
    return replace(tokens, images=(image,))


def patches_in(parts: ModelParts, processor: Any, image: Any) -> list[Patches]:
    """Where the image's own tokens lie on it."""
    inputs = _process(processor, [[image]])
    count = int(torch.isin(inputs["input_ids"], torch.tensor(parts.visual_ids)).sum())
    return patches_of(parts.root.config, processor, inputs, count)


def model_inputs(
    parts: ModelParts, processor: Any, rows: Sequence[Tokens], ids: Tensor
) -> dict[str, Tensor]:
    """The pixels of a batch, and whatever else its model needs beside the padded `ids`."""
    pictures = [[image] for row in rows for image in row.images]
    if not pictures:
        return {}
    inputs = dict(_process(processor, pictures).to(ids.device, dtype=parts.root.dtype))
    del inputs["input_ids"]
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & TOKEN_TYPE_KEYWORDS:
        inputs[name] = torch.isin(ids, ids.new_tensor(parts.visual_ids)).long()
    return inputs


def _process(processor: Any, pictures: list[list[Any]]) -> Any:
    return processor(
        text=[processor.image_token] * len(pictures),
        images=[[image.convert("RGB") for image in row] for row in pictures],
        add_special_tokens=False,
        padding=len(pictures) > 1,
        return_tensors="pt",
    )
