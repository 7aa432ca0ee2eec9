"""Ragged attention on a CPU: one call a layer, for all rows, heads, segments and tails.

The kernel in `kernel.py` reads entries where they lie, in any built-in coding. It knows only
addresses, so this file makes sure of everything that lies behind them.
"""

import ctypes
import struct

import torch
from torch import Tensor

from kvcomp.attention.cpu import records
from kvcomp.attention.cpu.launch import launcher, with_byte_strides
from kvcomp.attention.inputs import AttentionInput
from kvcomp.cache.addresses import FLOAT_TYPES

_CALL = struct.Struct(f"{records.CALL.itemsize // 8 - 2}q2d")  # it ends with two floats


def handles(inputs: AttentionInput) -> bool:
    queries = inputs.queries
    suitable = (
        inputs.has_segments
        and not (inputs.layout.static or torch.compiler.is_compiling())  # no tracer sees the kernel
        and queries.is_cpu
        and queries.dtype in FLOAT_TYPES
        and queries.dtype == inputs.tail_keys.dtype == inputs.tail_values.dtype
        and not inputs.needs_derivative
    )
    plan = _plan_record(inputs) if suitable else None
    return plan is not None and inputs.layer in plan.layers and launcher("kernel") is not None


def attend(inputs: AttentionInput) -> Tensor:
    plan, launch, rule, layout = (
        _plan_record(inputs),
        launcher("kernel"),
        inputs.rule,
        inputs.layout,
    )
    assert plan is not None and launch is not None
    if inputs.layer not in plan.layers:  # `handles` was asked about an earlier layer
        raise ValueError(
            f"The stored entries of layer {inputs.layer} differ from its new ones in their heads, "
            "their sizes or their device."
        )
    # These names hold on to the memory for as long as the kernel has its addresses.
    queries, query_strides = with_byte_strides(inputs.queries)
    keys, key_strides = with_byte_strides(inputs.tail_keys)
    values, value_strides = with_byte_strides(inputs.tail_values)
    asking, held = layout.query_positions.contiguous(), layout.tail_positions.contiguous()
    sinks = None if rule.sinks is None else rule.sinks.float().contiguous()
    (rows, heads, group, tokens, channels), (_, length) = queries.shape, held.shape
    assert keys.shape[:3] == values.shape[:3] == (rows, heads, length)
    assert channels in (keys.shape[3], keys.shape[3] + values.shape[3])
    assert asking.nbytes == 8 * rows * tokens and held.nbytes == 8 * rows * length
    output = queries.new_empty((rows, tokens, heads, group, values.shape[3]), dtype=torch.float32)
    workspace = output.new_empty(plan.workspace_size)

    call = (ctypes.c_int64 * (_CALL.size // 8 + 1 + heads))()  # then the kernel's counters
    _CALL.pack_into(
        call, 0,
        plan.address, plan.layers[inputs.layer], workspace.data_ptr(), output.data_ptr(),
        FLOAT_TYPES.index(queries.dtype), rule.window if inputs.windowed else 0, rule.chunked,
        0 if sinks is None else sinks.data_ptr(), length, held.data_ptr(), asking.data_ptr(),
        queries.data_ptr(), *query_strides,
        keys.data_ptr(), *key_strides,
        values.data_ptr(), *value_strides,
        rule.scale, rule.softcap or 0,
    )  # fmt: skip
    launch(plan.threads, call)
    return (output if queries.dtype == output.dtype else output.to(queries.dtype)).movedim(1, 3)


def _plan_record(inputs: AttentionInput) -> records.PlanRecord | None:
    tail_size = max(records.TILE, 1 << (inputs.tail_values.shape[2] - 1).bit_length())
    return inputs.plan.prepared(records.prepare, inputs.shape, tail_size, torch.get_num_threads())
