"""A row of input: its token ids, what each is there for, and where those of an image lie."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvcomp.errors import UnsupportedError

EMBEDDED = -1  # in place of a token id: fed as an embedding

_NOT_GIVEN: Any = None
_TILED = ("idefics3", "smolvlm")  # square tiles, row by row, and then the whole picture
_GRIDDED = ("qwen2_vl", "qwen2_5_vl")
_SQUARE = ("gemma3",)
_TILE_NAME = re.compile(r"<row_(\d+)_col_(\d+)>")


class Span(IntEnum):
    """What a token belongs to. Saved contexts store these numbers."""

    TEXT = 0
    TEMPLATE = 1
    QUESTION = 2
    ANSWER = 3
    IMAGE = 4
    EMBEDDING = 5


class Role(IntEnum):
    """Whose message a token is in, the template's text around it included.

    Saved contexts store these numbers.
    """

    UNKNOWN = 0  # where only ids were given
    SYSTEM = 1  # also the tools' schemas, and all that precedes the first other message's words
    USER = 2
    ASSISTANT = 3
    TOOL = 4


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: Tensor  # [T]; EMBEDDED where the input is an embedding
    spans: Tensor  # [T] uint8
    embeddings: tuple[Tensor, ...] = ()  # joined, a row for each EMBEDDED id
    images: tuple[Any, ...] = ()
    roles: Tensor = _NOT_GIVEN  # [T] uint8; by default all are unknown

    def __post_init__(self) -> None:
        if self.roles is _NOT_GIVEN:
            object.__setattr__(self, "roles", torch.zeros_like(self.spans))

    @classmethod
    def of(cls, ids: Sequence[int], span: Span, role: Role = Role.UNKNOWN) -> "Tokens":
        spans = torch.full((len(ids),), span, dtype=torch.uint8)
        return cls(torch.tensor(ids, dtype=torch.long), spans).said_by(role)

    @classmethod
    def of_embeddings(cls, embeddings: Tensor, role: Role = Role.UNKNOWN) -> "Tokens":
        tokens = cls.of([EMBEDDED] * len(embeddings), Span.EMBEDDING, role)
        return replace(tokens, embeddings=(embeddings,))

    @classmethod
    def of_model_input(cls, ids: Tensor, visual_ids: Sequence[int]) -> "Tokens":
        """What the ids alone tell, where no pipeline has built them."""
        spans = torch.zeros_like(ids, dtype=torch.uint8)
        spans[ids == EMBEDDED] = Span.EMBEDDING
        spans[torch.isin(ids, ids.new_tensor(visual_ids))] = Span.IMAGE
        return cls(ids, spans)

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            torch.cat([self.ids, other.ids]),
            torch.cat([self.spans, other.spans]),
            self.embeddings + other.embeddings,
            self.images + other.images,
            torch.cat([self.roles, other.roles]),
        )

    def said_by(self, role: Role) -> "Tokens":
        return replace(self, roles=torch.full_like(self.spans, role))

    @property
    def turns(self) -> Tensor:
        """`[T]`: how many replies have ended before each token. So a turn ends with its reply."""
        in_reply = self.roles == Role.ASSISTANT
        follows_reply = in_reply.roll(1) & ~in_reply
        follows_reply[:1] = False
        return follows_reply.cumsum(0)

    def plain_ids(self) -> Tensor:
        """Ids that an embedding table or a logits processor accepts.

        An embedding's place repeats one of the row's tokens, so repetition penalties are unchanged.
        """
        if not (embedded := self.ids == EMBEDDED).any():
            return self.ids
        text = self.ids[~embedded & (self.spans != Span.IMAGE)]
        return self.ids.masked_fill(embedded, text[0] if len(text) else 0)

    def after_users_text(self) -> list[int]:
        """The ids at the end that are the template's or the answer's. A reply goes on from them."""
        is_own = (self.spans == Span.TEMPLATE) | (self.spans == Span.ANSWER)
        return self.ids[len(self) - int(is_own.flip(0).cumprod(0).sum()) :].tolist()

    def cut(self, start: int, stop: int) -> "Tokens":
        """The tokens in a range, with their embeddings. Images are the caller's to divide."""
        embeddings = self.embeddings
        if embeddings:
            first, last = (int((self.ids[:end] == EMBEDDED).sum()) for end in (start, stop))
            embeddings = (torch.cat(embeddings)[first:last],)
        ids, spans, roles = (x[start:stop].clone() for x in (self.ids, self.spans, self.roles))
        return Tokens(ids, spans, embeddings, roles=roles)


class Patches(NamedTuple):
    name: str
    tokens: Tensor  # [rows, columns] over the whole picture: indices among the image's tokens


def patches_of(config: Any, processor: Any, inputs: Mapping[str, Any], count: int) -> list[Patches]:
    """Where an image's `count` tokens lie on the picture, which each family decides for itself.

    `inputs` are the processor's for that one image.
    """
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
