"""The cells of a sweep on one context: many presses, compressed and answered together.

`arguments` are the pipeline's own, such as `use_chat_template`, `answer_prefix`,
`max_new_tokens` or `eos_token_id`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvcomp.compat.calls import CACHE_KEYWORD
from kvcomp.hooks.attachment import attached
from kvcomp.pipeline.context import CompressedContext
from kvcomp.pipeline.decode import answer
from kvcomp.pipeline.pipeline import KVPressPipeline
from kvcomp.pipeline.prefill import prefill
from kvcomp.press.base import Press


@dataclass(frozen=True, eq=False)
class Cell:
    """One press's version of a context. Opaque to callers."""

    press: Press | None
    context: CompressedContext


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int]  # the answer's tokens, without the end token
    context_tokens: int
    kept_fraction: float
    cache_bytes: int  # what the cell's cache holds when it runs alone


def compress_cells(
    pipe: KVPressPipeline,
    context: str,
    presses: Sequence[Press | None],
    seen_question: str | None = None,
    **arguments: Any,
) -> list[Cell | Exception]:
    """A cell for each press, or the error that this press raised. None is the baseline.

    A `seen_question` is compressed with the context; ask "" of those cells.
    """
    options = pipe._options(arguments)
    builder = pipe._builder(options)
    prompt = pipe.preprocess(context, builder, options, False, None).prompt
    if seen_question is not None:
        prompt = builder.with_question(prompt, seen_question, "The question")
    cells: list[Cell | Exception] = []
    for press in presses:
        try:
            [contents] = prefill(builder.parts, pipe.processor, [prompt], press, options.backend)
            cells.append(Cell(press, CompressedContext(contents)))
        except Exception as error:
            cells.append(error)
    return cells


def answer_cells(
    pipe: KVPressPipeline,
    cells: Sequence[Cell],
    questions: Sequence[str],
    memory_limit: int | None = None,
    **arguments: Any,
) -> list[list[Answer] | Exception]:
    """`[cell][question]`, or a cell's error. A batch holds at most `memory_limit` cache bytes."""
    options = pipe._options({**arguments, "questions": questions})
    builder = pipe._builder(options)
    results: list[list[Answer] | Exception] = []
    for cell in cells:
        try:
            x = cell.context
            asked = pipe.preprocess(x, builder, options, True, None).questions
            [done] = answer(builder.parts, pipe.tokenizer, [x._contents], [asked], options)
            sizes = x.num_tokens, x.kept_fraction, x.cache_bytes
            results.append([Answer(pipe._text(ids), ids, *sizes) for [ids] in done])
        except Exception as error:
            results.append(error)
    return results


@torch.no_grad()
def answer_logits(
    pipe: KVPressPipeline, cell: Cell, question: str, ids: Sequence[int], **arguments: Any
) -> Tensor:
    """`[len(ids) + 1, vocabulary]`: what the cell predicts for each of `ids`, and after them."""
    options = pipe._options({**arguments, "question": question, "max_new_tokens": len(ids)})
    [asked] = pipe.preprocess(cell.context, pipe._builder(options), options, True, None).questions
    fed = torch.tensor([[*asked.ids.tolist(), *ids]], device=pipe.model.device)
    with attached(pipe.model, backend=options.backend):
        output = pipe.model(fed, **{CACHE_KEYWORD: cell.context.to_cache(pipe.model)})
    return output.logits[0, -len(ids) - 1 :].float()


def add_turn(
    pipe: KVPressPipeline, cell: Cell, question: str, reply: str, **arguments: Any
) -> Cell:
    """The cell after a turn in which `question` got `reply`. The turn is not compressed."""
    options = pipe._options(arguments)
    builder, past = pipe._builder(options), cell.context._contents
    closing = builder.next_turn()
    asked = builder.question(
        question, options.answer_prefix + reply, past.prompt.pending, "The question"
    )
    prompt = replace(closing, tokens=asked + closing.tokens)
    [contents] = prefill(builder.parts, None, [prompt], None, options.backend, [past])
    return Cell(cell.press, CompressedContext(contents))
