"""All the requests of one call, as one stream to the engine."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.sampling import Decoding
from kvcomp.errors import Failure
from kvcomp.evaluation.harness.contexts import ContextTokens
from kvcomp.evaluation.harness.request_errors import RequestError
from kvcomp.evaluation.harness.settings import Settings
from kvcomp.evaluation.harness.sizes import CacheSizes
from kvcomp.model.adapters import virtual_tokens
from kvcomp.model.tokens import Tokens


@dataclass(frozen=True)
class Item:
    """As the engine's `Request`, but for a context that is known only by its tokens."""

    number: int  # of the harness's request. The windows of one text have the same.
    context: ContextTokens
    question: Tokens | None = None
    continuation: Sequence[int] | None = None
    decoding: Decoding | None = None
    seed: int | None = None  # for sampling


def answers(
    engine: Engine,
    settings: Settings,
    items: Sequence[Item],
    max_rows: int | None,
    sizes: CacheSizes,
) -> Iterator[tuple[int, Answer]]:
    """Each item's index with its answer, as they end. `sizes` gains what each has held."""
    requests = _requests(settings, items, virtual_tokens(engine.runtime.parts))
    for request, answer in engine.generate(requests, max_rows):
        index, is_first_on_context = request.tag
        if isinstance(answer, Failure):
            cause = RuntimeError(answer.traceback)
            raise RequestError(items[index].number, answer.message) from cause
        sizes.add(answer, is_first_on_context)
        yield index, answer
        del request, answer  # they hold a context


def most_choices(prompts: Sequence[str]) -> int:
    """How many requests the same prompt has at most."""
    return max(Counter(filter(None, prompts)).values(), default=1)


def _requests(
    settings: Settings, items: Sequence[Item], virtual: Tensor | None
) -> Iterator[Request]:
    """Context by context, so that each is freed soon.

    The longest and the shortest go first. One may not fit into memory, and the other may be too
    short for the press, and neither should be found out hours into a run.
    """
    groups: dict[ContextTokens, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(item.context, []).append(index)
    contexts = sorted(groups, key=len, reverse=True)
    if len(contexts) > 2:
        contexts.insert(1, contexts.pop())
    for context in contexts:
        plan, seed, indices = context.planned(settings, virtual), context.seed, groups[context]
        for index in indices:
            item = items[index]
            yield Request(
                plan,
                item.question,
                item.decoding,
                continuation=item.continuation,
                seed=seed if item.seed is None else item.seed,
                tag=(index, index == indices[0]),
            )
