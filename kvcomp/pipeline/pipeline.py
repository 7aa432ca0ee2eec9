"""`KVPressPipeline`: the way in through `transformers.pipeline`."""

import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pipelines import PIPELINE_REGISTRY, Pipeline

from kvcomp.cache.convert import check_convertible, stock_length
from kvcomp.compat import caches
from kvcomp.compat.model import ModelParts
from kvcomp.pipeline.contents import Contents, put_in
from kvcomp.pipeline.context import CompressedContext
from kvcomp.pipeline.conversation import Conversation
from kvcomp.pipeline.decode import Completions, answer
from kvcomp.pipeline.options import COMPRESSION_ARGUMENTS, Options, check_names
from kvcomp.pipeline.prefill import prefill
from kvcomp.pipeline.prompt import PromptBuilder, with_question
from kvcomp.pipeline.request import Request, build_request, is_one_context
from kvcomp.pipeline.text import TextEncoder
from kvcomp.press.budget import check_count
from kvcomp.template import ChatTemplate

TASK = "kv-press-text-generation"
_LOCKS: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()


class KVPressPipeline(Pipeline):
    """Compress a context once, without sight of the question, then answer questions on it.

    The arguments are listed in docs/pipeline.md. Those given to `pipeline(...)` are defaults.
    """

    _load_tokenizer: Any = True
    _load_processor = None  # where the model has one
    _load_image_processor: Any = False
    _load_video_processor: Any = False
    _load_feature_extractor: Any = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ModelParts.of(self.model)
        self._encoder = TextEncoder(self.tokenizer)

    def __call__(self, context: Any, *, batch_size: int | None = None, **arguments: Any) -> Any:  # type: ignore[override]
        """`{"answer": ...}` for a `question`, `{"answers": [...]}` for `questions`.

        Many contexts give a list of those, worked out `batch_size` contexts at a time.
        """
        return self._run(context, batch_size, arguments, asking=True)

    def compress(self, context: Any, *, batch_size: int | None = None, **arguments: Any) -> Any:
        """A `CompressedContext`, to pass in place of the context; a list for many contexts."""
        check_names(arguments, COMPRESSION_ARGUMENTS, "compress")
        return self._run(context, batch_size, arguments, asking=False)

    def chat(
        self, context: Any = "", *, recompress: bool = False, **arguments: Any
    ) -> Conversation:
        """Start a conversation on a context, compressed already or not.

        With `recompress`, the press runs again after each turn, over all that has been said.
        """
        return Conversation._start(self, context, recompress, arguments)

    def _sanitize_parameters(self, **arguments: Any) -> tuple[dict[str, Any], ...]:
        Options.parse(arguments)
        return {}, arguments, {}

    def _options(self, arguments: dict[str, Any]) -> Options:
        defaults = dict(self._forward_params)
        if arguments.keys() & {"question", "questions"}:
            defaults |= {"question": None, "questions": None}
        return Options.parse(defaults | arguments)

    def _builder(self, options: Options) -> PromptBuilder:
        template = ChatTemplate(
            self.tokenizer,
            self.processor,
            bool(options.enable_thinking),
            options.use_chat_template is not False,
        )
        parts = ModelParts.of(self.model)
        return PromptBuilder(parts, template, self._encoder, options.split_special_tokens)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Hooks are on the model, not on a thread, so calls from several threads take turns."""
        with _LOCKS.setdefault(self.model, threading.RLock()), self.device_placement():
            yield

    def _run(
        self, inputs: Any, batch_size: int | None, arguments: dict[str, Any], asking: bool
    ) -> Any:
        options = self._options(arguments)
        size = next(x for x in (batch_size, self._batch_size, 1) if x is not None)
        check_count("batch_size", size, least=1)
        one = is_one_context(inputs)
        if not one and (options.cache is not None or "streamer" in options.generation):
            raise ValueError("`cache` and `streamer` serve one context, and several were given.")
        builder = self._builder(options)

        def requests(items: Iterable[Any]) -> Iterator[Request]:
            for number, item in enumerate(items):
                with self._exclusive():
                    request = self.preprocess(
                        item, builder, options, asking, None if one else number
                    )
                if request.contents is not None:
                    _check_nothing_to_compress(arguments)
                yield request

        def results(pending: Iterator[Request]) -> Iterator[Any]:
            while group := list(islice(pending, size)):
                with self._exclusive():
                    outputs = self._forward(group, builder, options)
                yield from (self.postprocess(*output, asking) for output in outputs)

        if isinstance(inputs, Iterator):
            return results(requests(inputs))
        # Every input is checked before the first is run, so that a bad one costs no work.
        done = list(results(iter(list(requests([inputs] if one else inputs)))))
        return done[0] if one else done

    def preprocess(  # type: ignore[override]
        self, item: Any, builder: PromptBuilder, options: Options, asking: bool, number: int | None
    ) -> Request:
        request = build_request(item, builder, options, asking, number)
        if (
            "streamer" in options.generation
            and len(request.questions) * options.sequences(self.model) > 1
        ):
            raise ValueError("A streamer shows one answer, and several were asked for.")
        if request.contents is None and request.prompt.truncated:
            warnings.warn(
                f"max_context_length={options.max_context_length} cut off the last "
                f"{request.prompt.truncated} tokens of a context.",
                stacklevel=1,
            )
        return request

    def _forward(  # type: ignore[override]
        self, requests: Sequence[Request], builder: PromptBuilder, options: Options
    ) -> list[tuple[Request, Contents | None, list[Completions]]]:
        parts = builder.parts
        capacity = _check_cache(options, parts, requests[0])
        if options.cache is not None:
            options = replace(options, bits=caches.bits(options.cache) or options.bits)
        if options.sees_question:
            return [(x, None, self._answer_aware(x, builder, options, capacity)) for x in requests]
        fresh = iter(prefill(builder, [x.prompt for x in requests if x.contents is None], options))
        contexts = [request.contents or next(fresh) for request in requests]
        questions = [request.questions for request in requests]
        answers = answer(parts, self.tokenizer, contexts, questions, options, capacity)
        if options.cache is not None:
            put_in(options.cache, contexts, parts)
        return list(zip(requests, contexts, answers, strict=True))

    def _answer_aware(
        self, request: Request, builder: PromptBuilder, options: Options, capacity: int | None
    ) -> list[Completions]:
        """Compress the context anew with each question."""
        answers = []
        for question in request.questions:
            prompt, rest = with_question(request.prompt, question)
            contexts = prefill(builder, [prompt], options)
            answers += answer(builder.parts, self.tokenizer, contexts, [[rest]], options, capacity)[
                0
            ]
            if options.cache is not None:
                put_in(options.cache, contexts, builder.parts)
        return answers

    def postprocess(  # type: ignore[override]
        self, request: Request, contents: Contents | None, answers: list[Completions], asking: bool
    ) -> Any:
        if contents is not None and not asking:
            return CompressedContext(contents)
        texts = [[self._text(ids) for ids in completions] for completions in answers]
        each = [text[0] if len(text) == 1 else text for text in texts]
        result: dict[str, Any] = {"answers": each} if request.plural else {"answer": each[0]}
        if request.prompt.truncated:
            result["truncated_tokens"] = request.prompt.truncated
        return result

    def _text(self, ids: list[int]) -> str:
        return str(self._encoder.tokenizer.decode(ids, skip_special_tokens=True))


def _check_nothing_to_compress(arguments: dict[str, Any]) -> None:
    for name in ("press", "max_context_length", "prefill_chunk_size", "bits"):
        if arguments.get(name) is not None and not getattr(arguments[name], "decodes", False):
            raise ValueError(f"This context is compressed already, so `{name}` would not be used.")


def _check_cache(options: Options, parts: ModelParts, request: Request) -> int | None:
    """The capacity of the caller's cache, once it is known to be empty and large enough."""
    if options.cache is None:
        return None
    if options.sees_question and len(request.questions) > 1:
        raise ValueError("`cache` holds one compressed context, and each question would make one.")
    if seen := stock_length(options.cache, parts):
        raise ValueError(f"`cache` already holds {seen} tokens. Pass an empty one, or reset() it.")
    check_convertible(options.cache, parts)
    capacity = caches.capacity(options.cache, parts.window)
    fed = max(0, options.max_new_tokens - 1) if request.questions else 0
    caches.check_room(request.longest + fed, capacity)
    return capacity


_MODEL_CLASSES: Any = (AutoModelForImageTextToText, AutoModelForCausalLM)
PIPELINE_REGISTRY.register_pipeline(TASK, KVPressPipeline, pt_model=_MODEL_CLASSES)
