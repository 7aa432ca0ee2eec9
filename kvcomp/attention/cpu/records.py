"""What Python hands to the CPU kernel: records of int64 fields, most of them addresses.

Every stride is in bytes. An address of 0 means that there is no such thing.
"""

from typing import Any

import numpy as np
import torch

from kvcomp.attention.addresses import FLOAT_TYPES, Field, Format, SideField

TILE = 64  # entries that are decoded together, and stay in the first-level cache
QUERY_BLOCK = 4  # queries that share each load of a key or a value
MOST_QUERIES = 64  # in one piece
SHORTEST_SPLIT = 256  # entries; a thread is not worth fewer
MOST_LEVELS = 256  # room for each number of bits in the table of levels
TAIL = -1  # in place of a segment's number

FLOAT, MIN_MAX, ROTATED = map(int, (Format.FLOAT, Format.MIN_MAX, Format.ROTATED))
FLOAT32, BFLOAT16 = map(FLOAT_TYPES.index, (torch.float32, torch.bfloat16))


def _record(names: str, **others: Any) -> np.dtype:
    return np.dtype([*((name, np.int64) for name in names.split()), *others.items()])


# A line of a stack's address table.
_SIDE = _record(" ".join(x.name.lower() for x in SideField))
_FIELDS = " ".join(x.name.lower() for x in Field if x < Field.KEYS)
SEGMENT = _record(_FIELDS, keys=_SIDE, values=_SIDE)

# One row in one of its reads. The first sharers stand for the rows' tails, and have no table.
SHARER = _record("row table layer_stride")
# Some queries of neighbouring sharers, and one of `splits` ranges of a segment or a tail. They
# are counted by sharer, then token, then query head. Their results go to `slot` and onwards.
PIECE = _record("first_sharer first_query queries segment split splits slot")
# Of keys or of values. A line of float32 numbers takes `stride` bytes, in the workspace and in
# the matrix that rotates queries, or turns outputs back.
WIDTH = _record("channels stride rotation")

# Where things lie in one thread's part of the workspace.
SPACE = _record("key_columns lines logits queries askers positions bias by_channel scales codes")
# What a thread notes of each query: the positions that it sees, its row's keep mask, and what a
# mean key adds to its logits.
ASKER = _record("oldest newest keep_mask", shift=np.float64)

# What stays the same for all layers and steps in which no row changes.
PLAN = _record(
    "rows heads group tokens query_channels sharers pieces piece_count slots slot_size "
    "levels thread_size partials_at",
    key=WIDTH,
    value=WIDTH,
    at=SPACE,
)
# Tails are `[B, H, T, D]`, and queries `[B, H, G, Q, D]`.
_TAILS = _record("address row_stride head_stride stride")
CALL = _record(
    "plan layer workspace output dtype window chunked sinks tail_length tail_positions "
    "query_positions queries row_stride head_stride group_stride token_stride",
    tail_keys=_TAILS,
    tail_values=_TAILS,
    scale=np.float64,
    softcap=np.float64,
)
