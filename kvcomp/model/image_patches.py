"""Where an image's tokens lie on the picture, which each family of models decides for itself."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcomp.errors import UnsupportedError

_TILED = ("idefics3", "smolvlm")  # square tiles, row by row, and then the whole picture
_GRIDDED = ("qwen2_vl", "qwen2_5_vl")
_SQUARE = ("gemma3",)
_TILE_NAME = re.compile(r"<row_(\d+)_col_(\d+)>")


class Patches(NamedTuple):
    name: str
    tokens: Tensor  # [rows, columns] over the whole picture: indices among the image's tokens


def patches_of(config: Any, processor: Any, inputs: Mapping[str, Any], count: int) -> list[Patches]:
    """`inputs` are the processor's for one image, which has `count` tokens."""
    tokens, family = torch.arange(count), config.model_type
    if family in _GRIDDED:
        rows = int(inputs["image_grid_thw"][0, 1]) // config.vision_config.spatial_merge_size
        return [Patches("", tokens.view(rows, -1))]
    if family in _SQUARE and not getattr(
        getattr(processor, "image_processor", None), "do_pan_and_scan", False
    ):
        return [Patches("", tokens.view(math.isqrt(count), -1))]
    if family not in _TILED:
        raise UnsupportedError(
            f"kvcomp does not know where the image tokens of this {family} model lie on the "
            f"picture. It knows {', '.join(_TILED + _GRIDDED + _SQUARE)}. Leave out `images`."
        )
    names = _TILE_NAME.findall(processor.tokenizer.decode(inputs["input_ids"][0]))
    side = math.isqrt(count // (len(names) + 1))
    tiles = tokens.view(-1, side, side)
    if not names:
        return [Patches("", tiles[0])]
    rows, columns = map(int, names[-1])
    joined = tiles[:-1].view(rows, columns, side, side).transpose(1, 2).reshape(rows * side, -1)
    return [Patches("tiles", joined), Patches("overview", tiles[-1])]
