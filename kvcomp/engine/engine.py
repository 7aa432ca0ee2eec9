"""`Engine`: what the pipeline, chats and sweeps all run on."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import cast

from kvcomp.attention.backend import backend_for
from kvcomp.engine.callers import Caller, Callers
from kvcomp.engine.context import Context, PlannedContext
from kvcomp.engine.memory import MemoryPlan
from kvcomp.engine.request import Answer, Request
from kvcomp.engine.runtime import Runtime
from kvcomp.engine.scheduler import Scheduler
from kvcomp.engine.shared_batch import shared_answers
from kvcomp.engine.writing import continuations
from kvcomp.errors import Failure
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press
from kvcomp.prompt.builder import Prompt


class Engine:
    """For one run, during which the model's weights do not change.

        contexts = engine.compress(prompt, presses)     # one prefill for all
        context = engine.extend(context, turn)
        for request, answer in engine.generate(requests):
            ...

    With `keep_going`, a request that fails gives a `Failure` in place of its answer, and the others
    go on. Without it, the error is raised.
    """

    def __init__(
        self,
        parts: ModelParts,
        backend: str | None = None,
        keep_going: bool = False,
        cuda_graphs: bool = True,
        counts_reads: bool = False,
    ) -> None:
        backend = backend or backend_for(parts.attention_name)
        write = partial(continuations, cuda_graphs=cuda_graphs)
        self.runtime = Runtime(parts, backend, keep_going, cuda_graphs, counts_reads, write)

    def generate(
        self,
        requests: Iterable[Request],
        max_rows: int | None = None,
        memory_limit_bytes: int | None = None,
    ) -> Scheduler:
        """Requests are read as there is room for them, and each comes out when its answer ends.

        A request may name a `PlannedContext`, which is then compressed only when its turn comes.
        The batch is sized from the device's free memory, within the two caps.
        """
        memory = MemoryPlan(self.runtime.parts, max_rows, memory_limit_bytes)
        caller = Caller(self.runtime, requests, max_rows, self.runtime.keep_going)
        return Scheduler(self.runtime, memory, Callers(caller))

    def generate_shared(
        self, requests: Iterable[Request], max_rows: int | None = None
    ) -> Iterator[tuple[Request, Answer]]:
        """As `generate`, in one batch with every other thread that uses the model in this way.

        `max_rows` caps the rows of this engine's calls. The first error of a call's requests ends
        it, and no other. Presses and streamers run in whichever thread drives the batch.
        """
        answers = shared_answers(Caller(self.runtime, requests, max_rows))
        return cast(Iterator[tuple[Request, Answer]], answers)

    def compress(
        self,
        prompt: Prompt,
        presses: Sequence[Press | None],
        bits: int | None = None,
        chunk_size: int | None = None,
        template: ChatTemplate | None = None,
        cancel: threading.Event | None = None,
    ) -> list[Context]:
        """A context for each press, from one prefill where the presses allow it."""
        plans = [PlannedContext(prompt, x, bits, chunk_size, template) for x in presses]
        contexts = {}
        for request, answer in self.generate(Request(plan, cancel=cancel) for plan in plans):
            if isinstance(answer, Failure):
                raise RuntimeError(answer.traceback)
            contexts[request.context] = answer.context
        return [contexts[plan] for plan in plans]

    def extend(
        self,
        context: Context,
        turn: Prompt,
        press: Press | None = None,
        recompress: bool = False,
        template: ChatTemplate | None = None,
        cancel: threading.Event | None = None,
    ) -> Context:
        """The context with a turn after it. See `PlannedContext` for what the press does."""
        press = press or context.decoding_press
        plan = PlannedContext(turn, press, template=template, past=context, recompress=recompress)
        [(_, answer)] = self.generate_shared([Request(plan, cancel=cancel)])
        return answer.context
