"""Attention over selected entries on a CPU: one call a layer, which loads only what was chosen.

The kernel in `selected_kernel.py` reads entries where they lie, in any built-in coding. It checks
the numbers of the pages, and trusts `StoredEntries` and the tails' rows and columns.
"""

import ctypes
import struct

import torch
from torch import Tensor

from kvcomp.attention.cpu import records
from kvcomp.attention.cpu.launch import launcher, with_byte_strides
from kvcomp.attention.selected import SelectedInput
from kvcomp.cache.addresses import FIELD_COUNT, FLOAT_TYPES

_CALL = struct.Struct(f"{records.SELECTED_CALL.itemsize // 8 - 2}q2d")  # it ends with two floats
_Record = ctypes.c_int64 * (_CALL.size // 8 + 1)  # then the kernel's counter
_ABSENT: tuple[int, ...] = (0,) * 6  # an address and five strides
_GROUP_STRIDE, _TOKEN_STRIDE = 3, 4  # their places there
_TASKS_PER_THREAD = 4  # with fewer, the heads of a group are shared out too


def handles(inputs: SelectedInput) -> bool:
    queries, lines = inputs.queries, inputs.stored.lines
    return (
        lines is not None
        and queries.is_cpu
        and lines.is_cpu
        and queries.dtype in FLOAT_TYPES
        and queries.dtype == inputs.tail_keys.dtype == inputs.tail_values.dtype
        and not torch.compiler.is_compiling()  # no tracer sees the kernel
        and not inputs.needs_derivative
        and launcher("selected_kernel") is not None
    )


def attend(inputs: SelectedInput) -> Tensor:
    queries = inputs.queries
    rows, heads, group, tokens, _ = queries.shape
    shape = rows, tokens, heads, group, inputs.tail_values.shape[3]
    output = _run(inputs, queries.new_empty(shape, dtype=torch.float32), wants_logits=False)
    return (output if queries.dtype == output.dtype else output.to(queries.dtype)).movedim(1, 3)


def logits(inputs: SelectedInput) -> Tensor:
    shape = *inputs.queries.shape[:4], inputs.pages.shape[4] * inputs.page_size
    output = inputs.queries.new_full(shape, -torch.inf, dtype=torch.float32)
    return _run(inputs, output, wants_logits=True)


def _run(inputs: SelectedInput, output: Tensor, wants_logits: bool) -> Tensor:
    stored, rule, launch = inputs.stored, inputs.rule, launcher("selected_kernel")
    assert launch is not None and stored.lines is not None
    # These names hold on to the memory for as long as the kernel has its addresses.
    queries, query_strides = with_byte_strides(inputs.queries)
    keys, key_strides = with_byte_strides(inputs.tail_keys)
    values, value_strides = with_byte_strides(inputs.tail_values)
    sinks = None if rule.sinks is None else rule.sinks.float().contiguous()
    rows, heads, group, tokens, channels = queries.shape
    page_count, width = inputs.pages.shape[4], stored.places.shape[2]
    segment_count, column_count = stored.lines.shape[1], inputs.tail_columns.shape[1]
    assert keys.shape[1:] == (heads, values.shape[2], channels) and inputs.page_size > 0

    listed = rows, heads, group, tokens, page_count
    pages = _by_query(inputs.pages, torch.int64, listed)
    added = products = _ABSENT
    if inputs.added is not None and not wants_logits:
        added = _by_query(inputs.added, torch.float32, listed)
    if inputs.products is not None and not wants_logits:
        slots = page_count * inputs.page_size
        products = _by_query(inputs.products, torch.float32, (*listed[:4], slots))
    sharers = 1  # the queries that have one list, and so read each entry together
    if not (pages[_GROUP_STRIDE] or added[_GROUP_STRIDE]):
        # Tokens differ in their recent entries, which `logits` does not read.
        sharers = group * tokens if wants_logits and not pages[_TOKEN_STRIDE] else group
    threads = torch.get_num_threads()
    is_plenty = threads == 1 or rows * heads * tokens >= _TASKS_PER_THREAD * threads
    plan = records.prepare_selected(channels, values.shape[3], stored.storages)
    workspace = output.new_empty(threads * plan.thread_size)

    call = _Record()
    _CALL.pack_into(
        call, 0,
        plan.address, plan.at, workspace.data_ptr(), output.data_ptr(), wants_logits,
        FLOAT_TYPES.index(queries.dtype), 0 if sinks is None else sinks.data_ptr(),
        rows, heads, group, tokens, sharers, group if sharers == 1 and is_plenty else 1,
        page_count, inputs.page_size,
        _packed(stored.counts, torch.int64, (rows, heads)),
        _packed(stored.places, torch.int32, (rows, heads, width)), width,
        _packed(stored.lines, torch.int64, (rows, segment_count, FIELD_COUNT)), segment_count,
        _packed(inputs.tail_rows, torch.int64, (rows,)),
        _packed(inputs.tail_columns, torch.int64, (rows, column_count)), column_count,
        keys.shape[2],
        queries.data_ptr(), *query_strides, 0,
        *_by_token(inputs.seen, (rows, heads, tokens)),
        *_by_token(inputs.recent, (rows, heads, tokens)),
        *pages, *added, *products,
        keys.data_ptr(), *key_strides,
        values.data_ptr(), *value_strides,
        rule.scale, rule.softcap or 0,
    )  # fmt: skip
    launch(threads, call)
    return output


def _packed(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    assert tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape
    assert tensor.is_contiguous()
    return tensor.data_ptr()


def _by_token(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    assert tensor.is_cpu and tensor.dtype == torch.int64 and tensor.shape == shape
    row, head, token = tensor.stride()
    return tensor.data_ptr(), 8 * row, 8 * head, 0, 8 * token, 0


def _by_query(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Its address and strides. The group's axis may have a size of 1."""
    own, size = tensor.shape, dtype.itemsize
    assert tensor.is_cpu and tensor.dtype == dtype and own in (shape, (*shape[:2], 1, *shape[3:]))
    row, head, group, token, last = tensor.stride()
    group = group if own[2] > 1 else 0
    return tensor.data_ptr(), size * row, size * head, size * group, size * token, size * last
