"""Answering the same questions in many cells of a sweep, in as few batches as memory allows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvcomp.attention.backends import backend_for
from kvcomp.cache import convert
from kvcomp.cache.measure import held_bytes
from kvcomp.pipeline import decode
from kvcomp.pipeline.cell import Cell
from kvcomp.pipeline.contents import Contents, cache_of
from kvcomp.pipeline.options import Options
from kvcomp.pipeline.pipeline import KVPressPipeline
from kvcomp.pipeline.prompt import PromptBuilder
from kvcomp.pipeline.request import Request, check_length, check_question
from kvcomp.tokens import Tokens


@dataclass(frozen=True)
class Answer:
    text: str
    ids: list[int]  # the answer's tokens, without the end token
    context_tokens: int
    kept_fraction: float
    cache_bytes: int  # what the cell's cache holds when it runs alone


def answer_cells(
    pipe: KVPressPipeline,
    cells: Sequence[Cell],
    questions: Sequence[str],
    memory_limit: int | None = None,
    **arguments: Any,
) -> list[list[Answer] | Exception]:
    """`[cell][question]`, or a cell's error. A batch holds at most `memory_limit` cache bytes."""
    options = pipe._options(arguments)
    builder = pipe._builder(options)
    results: dict[Cell, list[Answer] | Exception] = {}

    def run(batch: list[Cell], masked: bool) -> None:
        try:
            asked = [asked_of(builder, batch[0], question, options) for question in questions]
            results.update(
                zip(batch, _answer(pipe, builder, batch, masked, asked, options), strict=True)
            )
            return
        except Exception as error:
            if len(batch) == 1:
                results[batch[0]] = error
                return
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):  # to find whose it was
            run(half, masked)

    backend = options.backend or backend_for(builder.parts.attention_name)
    for batch, masked in _batches(cells, len(questions), options, backend, memory_limit):
        run(batch, masked)
    return [results[cell] for cell in cells]


def _batches(
    cells: Sequence[Cell], questions: int, options: Options, backend: str, limit: int | None
) -> Iterator[tuple[list[Cell], bool]]:
    """Batches of cells, and whether each reads the full cache under masks or copies of its own.

    Masks are used where the copies would together be larger than the full cache.
    """
    families = defaultdict(list)
    for cell in cells:
        if cell.full.decoder is not None or options.generation.get("do_sample"):
            yield [cell], False  # its rows are to be exactly those of a run alone
        else:
            families[cell.full if cell.is_choice else None].append(cell)
    rest = families.pop(None, [])
    for full, family in families.items():
        if sum(cell.kept_fraction for cell in family) <= 1 or backend == "flash_attention_2":
            rest += family
        else:
            yield from ((x, True) for x in _within(family, questions, options, limit, full))
    yield from ((x, False) for x in _within(rest, questions, options, limit, None))


def _within(
    cells: list[Cell], questions: int, options: Options, limit: int | None, shared: Contents | None
) -> Iterator[list[Cell]]:
    batch: list[Cell] = []
    base = used = 0 if shared is None else held_bytes(shared.kept)
    for cell in cells:
        rows = min(questions, decode.QUESTIONS_AT_ONCE)
        size = rows * options.max_new_tokens * cell.bytes_per_token
        size += cell.cache_bytes if shared is None else rows * cell.entries_seen
        if batch and limit is not None and used + size > limit:
            yield batch
            batch, used = [], base
        batch.append(cell)
        used += size
    if batch:
        yield batch


def asked_of(builder: PromptBuilder, cell: Cell, question: str, options: Options) -> Tokens:
    prompt = cell.full.prompt
    asked = cell.held + builder.question(
        question, options.answer_prefix, prompt.pending, "The question"
    )
    check_question(asked, "The question")
    check_length(
        builder, Request(prompt, None, [asked], False), options.max_new_tokens, "The context"
    )
    return asked


def _answer(
    pipe: KVPressPipeline,
    builder: PromptBuilder,
    cells: list[Cell],
    masked: bool,
    asked: list[Tokens],
    options: Options,
) -> list[list[Answer]]:
    parts, full = builder.parts, cells[0].full
    if full.decoder is not None:
        return [[_answer_evicting(pipe, builder, full, question, options) for question in asked]]
    if masked:
        done: list[list[decode.Completions]] = [[[] for _ in asked] for _ in cells]
        for [(_, indices)] in decode.groups([asked], [None], same_length=parts.recurrent):
            cache, rows = (
                cache_of(full, parts),
                [(c, q) for c in range(len(cells)) for q in indices],
            )
            cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long))
            for index, layer in convert.ragged_layers(cache).items():
                layer.allowed = torch.stack([cells[c].mask(index) for c, _ in rows])
            pasts, questions = [full.prompt.tokens] * len(rows), [asked[q] for _, q in rows]
            completions = decode.complete(parts, pipe.tokenizer, cache, pasts, questions, options)
            for (c, q), ids in zip(rows, completions, strict=True):
                done[c][q] = [ids]
    else:
        contexts = [cell.contents() for cell in cells]
        done = decode.answer(parts, pipe.tokenizer, contexts, [asked] * len(cells), options)
    return [
        [Answer(pipe._text(ids), ids, len(x.full), x.kept_fraction, x.cache_bytes) for [ids] in own]
        for x, own in zip(cells, done, strict=True)
    ]


def _answer_evicting(
    pipe: KVPressPipeline,
    builder: PromptBuilder,
    context: Contents,
    asked: Tokens,
    options: Options,
) -> Answer:
    """Under a press that evicts while decoding, sizes are measured after the last token."""
    cache, pasts = cache_of(context, builder.parts), [context.prompt.tokens]
    [ids] = decode.complete(
        builder.parts, pipe.tokenizer, cache, pasts, [asked], options, context.decoder
    )
    present = [layer.row(0)[2] >= 0 for layer in convert.ragged_layers(cache).values()]
    seen = int(cache.get_seq_length(min(context.kept)))
    share = sum(int(x.sum()) for x in present) / (seen * sum(map(len, present)))
    return Answer(pipe._text(ids), ids, len(context), share, held_bytes(cache.layers))
