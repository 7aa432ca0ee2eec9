"""One layer's attention in a decode step, over selected pages and over all entries.

`python -m experiments.gpu_check.selected_read` prints a line for each case. It fails if selecting
every page does not give dense attention. It has never run on a GPU.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from kvcomp.attention import reference, selected
from kvcomp.attention.gpu import ragged as gpu_ragged
from kvcomp.attention.gpu import selected as gpu_selected
from kvcomp.attention.inputs import AttentionInput, AttentionRule, Layout
from kvcomp.attention.plan import AttentionPlan
from kvcomp.attention.selected import SelectedInput, StoredEntries
from kvcomp.cache.addresses import Field
from kvcomp.cache.segment import Segment
from kvcomp.cache.stack import SegmentStack

_HEADS, _GROUP, _SIZE = 8, 4, 128  # as in Llama-3.1-8B
_PAGE_SIZE, _TAIL = 16, 32
# A call reads one of so many parts of the pages, so that none finds its entries in the GPU's cache.
_PARTS = 16
_ROUNDS = 5
_AGREEMENT = 0.02  # as a share of the norm


def made_up(
    rows: int, tokens: int, bits: int | None, device: torch.device
) -> tuple[AttentionInput, SelectedInput]:
    """The same step twice, with a context for each row. The second lists all pages, shuffled."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, _SIZE, dtype=torch.bfloat16, device=device)

    def counted(*shape: int) -> Tensor:
        return torch.arange(shape[-1], device=device).expand(shape).contiguous()

    def stack() -> SegmentStack:
        keys, values = normal(2, _HEADS, tokens)
        segment = Segment.pack(keys, values, counted(_HEADS, tokens))
        return SegmentStack({0: (segment,)}).copied_out(bits)

    stacks = [stack() for _ in range(rows)]
    queries, rule = normal(rows, 1, _HEADS, _GROUP).movedim(1, 3), AttentionRule(0.2, _GROUP)
    (keys, values), columns = normal(2, rows, _HEADS, _TAIL), counted(rows, _TAIL)
    layout = Layout(tokens + columns[:, -1:], tokens + columns, tokens + _TAIL, padded=False)
    plan = AttentionPlan([(x,) for x in stacks])

    lines = np.stack([x.addresses.lines[:, 0] for x in stacks if x.addresses is not None])
    counts = torch.full((rows, _HEADS), tokens, device=device)
    places = counted(rows, _HEADS)[..., None] * tokens + counted(tokens + _TAIL)
    storages = frozenset(lines[..., Field.STORAGE].flatten().tolist())
    stored = StoredEntries(
        counts, places.int(), torch.from_numpy(lines).to(device), storages,
        lambda row: stacks[row].layers[0],
    )  # fmt: skip
    pages = torch.rand(rows, _HEADS, 1, 1, tokens // _PAGE_SIZE, device=device).argsort()
    recent = counts[..., None]
    return AttentionInput(queries, keys, values, layout, rule, plan, layer=0), SelectedInput(
        queries, rule, stored, keys, values, counted(rows), columns,
        recent + _TAIL, recent, pages, _PAGE_SIZE,
    )  # fmt: skip


def microseconds(calls: Sequence[Callable[[], Tensor]], device: torch.device) -> float:
    """For each call. A GPU replays them from a graph, as it does a decode step."""

    def run() -> None:
        for call in calls:
            call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    run()  # it compiles the kernels
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            run()
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        (replay if device.type == "cuda" else run)()
        times.append(time.perf_counter() - start)
    return 1e6 * median(times) / len(calls)


@torch.inference_mode()
def compare(rows: int, tokens: int, bits: int | None, device: torch.device) -> tuple[str, bool]:
    """The line to print, and whether the two kernels agree. A CPU rehearses with the references."""
    dense, every_page = made_up(rows, tokens, bits, device)
    read_all, read_selected = gpu_ragged.attend, gpu_selected.attend
    if device.type != "cuda":
        read_all, read_selected = partial(reference.attend, fused=True), selected.attend
    expected = read_all(dense).float()
    error = float((read_selected(every_page) - expected).norm() / expected.norm())

    parts = [replace(every_page, pages=x) for x in every_page.pages.chunk(_PARTS, dim=4)]
    over_all = microseconds([partial(read_all, dense)] * len(parts), device)
    over_part = microseconds([partial(read_selected, x) for x in parts], device)
    line = (
        f"batch {rows}, {bits or 16}-bit, {tokens // len(parts)} of {tokens} entries: "
        f"{over_part:.0f} us, dense {over_all:.0f} us = {over_all / over_part:.1f}x; "
        f"all pages are {error:.2%} from dense"
    )
    return (line, True) if error <= _AGREEMENT else (f"{line}: WRONG", False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device, all_agree = parser.parse_args().device, True
    batches, tokens = ((1, 16), 32_768) if device.type == "cuda" else ((1,), 2 * _PAGE_SIZE)
    for bits in (None, 4):
        for rows in batches:
            line, agrees = compare(rows, tokens, bits, device)
            print(line, flush=True)
            all_agree &= agrees
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()
