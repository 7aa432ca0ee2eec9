"""The cells of a sweep on one context: many presses, compressed and answered together.

`arguments` are the pipeline's own, such as `use_chat_template`, `answer_prefix`,
`max_new_tokens` or `eos_token_id`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.compat.calls import CACHE_KEYWORD
from kvcomp.hooks.attachment import attached
from kvcomp.pipeline.cell import Cell as Cell
from kvcomp.pipeline.cell_answers import Answer as Answer
from kvcomp.pipeline.cell_answers import answer_cells as answer_cells
from kvcomp.pipeline.cell_answers import asked_of
from kvcomp.pipeline.contents import cache_of
from kvcomp.pipeline.fanout import Fanout, can_share
from kvcomp.pipeline.pipeline import KVPressPipeline
from kvcomp.pipeline.prefill import extend, prefill
from kvcomp.pipeline.prompt import with_question
from kvcomp.press.base import Press
from kvcomp.tokens import Span, Tokens


def compress_cells(
    pipe: KVPressPipeline,
    context: str,
    presses: Sequence[Press | None],
    seen_question: str | None = None,
    bits: Sequence[int | None] | None = None,
    **arguments: Any,
) -> list[Cell | Exception]:
    """A cell for each press, or the error that this press raised. None is the baseline.

    A `seen_question` is compressed with the context; ask "" of those cells. `bits` gives each
    cell a bit width.
    """
    options = pipe._options(arguments)
    builder = pipe._builder(options)
    prompt, held = (
        pipe.preprocess(context, builder, options, False, None).prompt,
        Tokens.of([], Span.TEXT),
    )
    if seen_question is not None:
        asked = builder.question(seen_question, "", prompt.pending, "The question")
        prompt, rest = with_question(prompt, asked)
        held = rest.cut(0, int((rest.spans == Span.QUESTION).sum()))

    widths = [None] * len(presses) if bits is None else bits
    cells: dict[int, Cell | Exception] = {}
    for index, press in enumerate(presses):
        if seen_question is None and press and (needy := press.having("needs_question")):
            name = type(needy).__name__
            cells[index] = ValueError(f"{name} needs to see the question. Set query_aware=true.")
    sharing = {
        i: x for i, x in enumerate(presses) if i not in cells and (x is None or can_share(x))
    }
    if len(sharing) > 1 and options.prefill_chunk_size is None:
        pressed = {index: press for index, press in sharing.items() if press is not None}
        fanout = Fanout(list(pressed.values()))
        try:
            [full] = prefill(builder, [prompt], replace(options, press=fanout))
        except Exception:  # perhaps the whole cache does not fit: each cell then tries alone
            pass
        else:
            cells |= {index: Cell(full, None, held, widths[index]) for index in sharing}
            for index, outcome in zip(pressed, fanout.outcomes, strict=True):
                cells[index] = outcome.error or Cell(full, outcome, held, widths[index])
    for index, press in enumerate(presses):
        if index not in cells:
            try:
                own = replace(options, press=press, bits=widths[index])
                cells[index] = Cell(prefill(builder, [prompt], own)[0], None, held)
            except Exception as error:
                cells[index] = error
    return [cells[index] for index in range(len(presses))]


@torch.no_grad()
def answer_logits(
    pipe: KVPressPipeline, cell: Cell, question: str, ids: Sequence[int], **arguments: Any
) -> Tensor:
    """`[len(ids) + 1, vocabulary]`: what the cell predicts for each of `ids`, and after them."""
    options = pipe._options({**arguments, "max_new_tokens": len(ids)})
    builder, press = pipe._builder(options), cell.full.decoder
    asked = asked_of(builder, cell, question, options).ids.tolist()
    fed = torch.tensor([[*asked, *ids]], device=builder.parts.input_device)
    # A press that evicts while decoding must see the calls that decoding would make.
    calls = [fed] if press is None else fed.split([len(asked)] + [1] * len(ids), dim=1)
    inputs = {
        CACHE_KEYWORD: cache_of(cell.contents(), builder.parts),
        "logits_to_keep": len(ids) + 1,
    }
    with attached(pipe.model, press, options.backend):
        logits = [pipe.model(call, **inputs).logits[0] for call in calls]
    return torch.cat(logits)[-len(ids) - 1 :].float()


def add_turn(
    pipe: KVPressPipeline, cell: Cell, question: str, reply: str, **arguments: Any
) -> Cell:
    """The cell after a turn in which `question` got `reply`. The turn is not compressed."""
    options = pipe._options({**arguments, "max_new_tokens": 0})
    options = replace(options, answer_prefix=options.answer_prefix + reply)
    builder, past = pipe._builder(options), cell.contents()
    closing = builder.next_turn()
    turn = replace(closing, tokens=asked_of(builder, cell, question, options) + closing.tokens)
    return Cell(
        extend(builder, past, turn, past.decoder, False, options), None, cell.held.cut(0, 0)
    )
