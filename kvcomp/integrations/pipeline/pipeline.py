"""`KVPressPipeline`: the way in through `transformers.pipeline`, and how it loads a model."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pipelines import PIPELINE_REGISTRY, Pipeline

from kvcomp.engine.runtime import lock_of
from kvcomp.integrations.adapter.convert import cache_of, check_convertible, stock_length
from kvcomp.integrations.pipeline.compressed_context import CompressedContext
from kvcomp.integrations.pipeline.conversation import Conversation
from kvcomp.integrations.pipeline.inputs import (
    Item,
    as_written,
    check_nothing_to_compress,
    is_one_context,
)
from kvcomp.integrations.pipeline.options import (
    COMPRESSION_ARGUMENTS,
    LIKELIHOOD_ARGUMENTS,
    Options,
    check_names,
    without_harmless,
)
from kvcomp.integrations.pipeline.run import Answered, Run
from kvcomp.integrations.pipeline.selectors import press_settings
from kvcomp.model import caches
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.model.peft_adapters import SavedAdapter, active_configs, check_runs_in_engine, kind_of
from kvcomp.press.budget import check_count
from kvcomp.prompt.builder import PromptBuilder
from kvcomp.prompt.encoder import TextEncoder

log = logging.getLogger(__name__)

TASK = "kv-press-text-generation"

# For each model that was just loaded with an adapter, until its pipeline is built.
_ADAPTERS: "WeakKeyDictionary[Any, SavedAdapter]" = WeakKeyDictionary()
# transformers fails on these, or loads them without some of their weights.
_ONLY_PEFT_LOADS = ("ADALORA", "ADAPTION_PROMPT", "ALORA", "POLY", "RANDLORA", "SHADOW", "XLORA")


class KVPressPipeline(Pipeline):
    """Compress a context once, without sight of the question, and then answer questions on it.

    Make one with `transformers.pipeline("kv-press-text-generation", model=...)`, after you have
    imported kvcomp. The manual's page on the pipeline lists the arguments of its methods. Those
    that you give to `pipeline(...)` become the defaults.

    Threads may share a pipeline. Their calls then run in one batch, and an error ends only the call
    that caused it. A call that is given `cancel=threading.Event()` frees its memory and raises
    `concurrent.futures.CancelledError` once that event is set.

    A model in training mode answers without dropout, and is left in that mode. After Ctrl-C or a
    cancelled call, contexts and conversations are as they were before it.
    """

    _load_tokenizer: Any = True
    _load_processor = None  # where the model has one
    _load_image_processor: Any = False
    _load_video_processor: Any = False
    _load_feature_extractor: Any = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._checked_parts()
        self._encoder = TextEncoder(self.tokenizer)
        _check_adapters_tokenizer(self.model, self.tokenizer, self.processor)

    def __call__(self, context: Any, *, batch_size: int | None = None, **arguments: Any) -> Any:  # type: ignore[override]
        """Answer questions on a context, or on each of many contexts.

        A `question` gives `{"answer": ...}`, and `questions` give `{"answers": [...]}`. Many
        contexts give a list of such results. As many run together as fit in memory, and no more
        than `batch_size` if that is given. With `num_return_sequences`, each answer is a list of
        texts.

        Beside the answers, and shaped like them, are `prompt_tokens` (evicted ones included),
        `completion_tokens` (an end token included) and `stop_reason`, which is `"end_token"`,
        `"max_new_tokens"`, `"stop_string"` or `"stopping_criteria"`.
        """
        return self._results(context, batch_size, arguments, asking=True)

    def compress(self, context: Any, *, batch_size: int | None = None, **arguments: Any) -> Any:
        """Compress a context now, to ask questions of it later.

        This returns a [`CompressedContext`][kvcomp.CompressedContext], to pass in place of the
        context. Many contexts give a list of them.
        """
        arguments = without_harmless(arguments)
        check_names(arguments, COMPRESSION_ARGUMENTS, "compress")
        return self._results(context, batch_size, arguments, asking=False)

    def log_likelihood(
        self,
        context: Any,
        continuations: Sequence[str] | None = None,
        *,
        batch_size: int | None = None,
        **arguments: Any,
    ) -> Any:
        """Return, for each continuation, the log-probability that the answer begins with it.

        That is the sum over its tokens. The context is compressed once, and every token is
        predicted from what the press has kept. Many contexts give a list for each, and an item may
        bring its own `continuations`.

        A token that spans the end of the `answer_prefix` and the start of a continuation is scored.
        Under a press that evicts while decoding, a continuation is fed token by token, as an answer
        is.
        """
        check_names(arguments, LIKELIHOOD_ARGUMENTS, "log_likelihood")
        options, one = self._options(arguments), is_one_context(context)
        numbered = [(None, context)] if one else [*enumerate(as_written(context))]
        batch_size, items = self._checked(batch_size), []
        with self._preparing(options) as run:  # every input is checked before the first is run
            for number, given in numbered:
                own = given.get("continuations") if isinstance(given, Mapping) else None
                read = run.read(given, True, number)
                items.append(read.to_score(continuations if own is None else own))
                if read.context is not None:
                    check_nothing_to_compress(arguments, read.context)
        found = run.score(items, batch_size)
        return found[0] if one else found

    def chat(
        self, context: Any = "", *, recompress: bool = False, **arguments: Any
    ) -> Conversation:
        """Start a conversation on a context, compressed already or not.

        With `recompress`, the press runs again after each turn, over all that has been said. A
        press that evicts while decoding does so after each turn, with or without it. Turns are kept
        as the chat template writes them, which may be without their reasoning.
        """
        return Conversation._start(self, context, recompress, arguments)

    def _sanitize_parameters(self, **arguments: Any) -> tuple[dict[str, Any], ...]:
        Options.parse(arguments)
        return {}, arguments, {}

    def _options(self, arguments: dict[str, Any]) -> Options:
        defaults = {**self._forward_params, "_press_is_default": "press" not in arguments}
        if arguments.keys() & {"question", "questions"}:
            defaults |= {"question": None, "questions": None}
        own = arguments.get("chat_template_kwargs")
        if isinstance(own, Mapping) and "enable_thinking" in own:
            defaults.pop("enable_thinking", None)
        return Options.parse(defaults | arguments)

    @contextmanager
    def _preparing(self, options: Options) -> Iterator[Run]:
        """Hold the run's lock once for all that precedes its requests.

        Each time that a call takes it, it waits for a step of the other threads' batch.
        """
        parts = self._checked_parts()
        with lock_of(parts):
            yield self._run(options, parts)

    def _run(self, options: Options, parts: ModelParts | None = None) -> Run:
        template = ChatTemplate(
            self.tokenizer,
            self.processor,
            bool(options.enable_thinking),
            options.use_chat_template is not False,
            variables=options.chat_template_kwargs,
        )
        template.check_variables()
        options.warn_of_unused(self.model, template)
        if self._encoder.tokenizer is not template.tokenizer:  # `pipe.tokenizer` was assigned
            self._encoder = TextEncoder(self.tokenizer)
        parts = parts or self._checked_parts()
        return Run(
            PromptBuilder(parts, template, self._encoder, options.split_special_tokens), options
        )

    def _checked_parts(self) -> ModelParts:
        """For each call, as the caller may have switched to another adapter."""
        parts = ModelParts.of(self.model)
        check_runs_in_engine(active_configs(parts))
        return parts

    def _checked(self, batch_size: int | None) -> int | None:
        batch_size = self._batch_size if batch_size is None else batch_size
        if batch_size is not None:
            check_count("batch_size", batch_size, least=1)
        return batch_size

    def _results(
        self, inputs: Any, batch_size: int | None, arguments: dict[str, Any], asking: bool
    ) -> Any:
        options, batch_size = self._options(arguments), self._checked(batch_size)
        one, inputs = is_one_context(inputs), as_written(inputs)
        if not one and (options.cache is not None or "streamer" in options.generation):
            raise ValueError("`cache` and `streamer` serve one context, and several were given.")
        if options.cache is not None:
            _check_cache_is_empty(options.cache, ModelParts.of(self.model))
            options = replace(options, bits=_bits_to_store(options, inputs))

        def items(run: Run, given: Iterable[tuple[int, Any]]) -> Iterator[Item]:
            for number, context in given:
                with run.lock:
                    item = self.preprocess(context, run, asking, None if one else number)
                if item.context is not None:
                    check_nothing_to_compress(arguments, item.context)
                yield item

        def results(run: Run, pending: Iterable[Item]) -> Iterator[Any]:
            for answered in self._forward(pending, run, batch_size, asking):
                yield self.postprocess(answered, asking)

        def all_at_once(given: list[tuple[int, Any]]) -> Iterator[Any]:
            """Every input is checked before the first is run, so that a bad one costs no work."""
            with self._preparing(options) as run:
                checked = list(items(run, given))
                if any(item.questions for item in checked):
                    run.prepare_decoding()
            return results(run, checked)

        if isinstance(inputs, Iterator):
            run = self._run(options)
            if batch_size in (None, 1):  # the next item, or the model, may depend on this answer
                return (x for numbered in enumerate(inputs) for x in all_at_once([numbered]))
            return results(run, items(run, enumerate(inputs)))
        done = list(all_at_once(list(enumerate([inputs] if one else inputs))))
        return done[0] if one else done

    def preprocess(self, given: Any, run: Run, asking: bool, number: int | None) -> Item:  # type: ignore[override]
        options, read = run.options, run.read(given, asking, number)
        item = read.to_answer() if asking else read.to_compress()
        if "streamer" in options.generation and run.answers_of(item) > 1:
            raise ValueError("A streamer shows one answer, and several were asked for.")
        if options.cache is not None:
            _check_cache_has_room(options, run.builder.parts, item)
        return item

    def _forward(  # type: ignore[override]
        self, items: Iterable[Item], run: Run, batch_size: int | None, asking: bool
    ) -> Iterator[Answered]:
        cache = run.options.cache
        for answered in run.answer(
            items, batch_size, keep_contexts=not asking or cache is not None
        ):
            if cache is not None and answered.context is not None:
                cache_of(answered.context, run.builder.parts, cache)
            yield answered

    def postprocess(self, answered: Answered, asking: bool) -> Any:  # type: ignore[override]
        if (context := answered.context) is not None and not asking:
            if answered.item.context is None:
                settings = press_settings(answered.item.options.press)
                context = replace(context, press_settings=settings)
            return CompressedContext(context)
        item, completions = answered.item, answered.completions
        is_plural = item.options.questions is not None

        def shaped(by_question: Iterable[list[Any]]) -> Any:
            each = [own[0] if len(own) == 1 else own for own in by_question]
            return each if is_plural else each[0]

        texts = ([self._encoder.decode(x.ids) for x in own] for own in completions)
        lengths = zip(item.prompt_tokens, completions, strict=True)
        result = {
            "answers" if is_plural else "answer": shaped(texts),
            "prompt_tokens": shaped([length] * len(own) for length, own in lengths),
            "completion_tokens": shaped([x.token_count for x in own] for own in completions),
            "stop_reason": shaped([x.stop_reason for x in own] for own in completions),
        }
        prompt, _ = item.prompts[0]
        if truncated := prompt.truncated:
            result["truncated_tokens"] = truncated
        return result


def _bits_to_store(options: Options, context: Any) -> int | None:
    """A `QuantizedCache` sets them, and must not be at odds with anything else that does."""
    bits = caches.bits(options.cache)
    if bits is None:
        return options.bits
    if options.bits not in (None, bits):
        raise ValueError(f"bits={options.bits} would not be used: `cache` stores {bits} bits.")
    if isinstance(context, CompressedContext) and context._context.bits != bits:
        raise ValueError(
            f"This context is compressed already, so the answers would not read the {bits}-bit "
            "entries of `cache`. Pass `bits` to pipe.compress."
        )
    return bits


def _check_cache_is_empty(cache: Any, parts: ModelParts) -> None:
    if seen := stock_length(cache, parts):
        raise ValueError(f"`cache` already holds {seen} tokens. Pass an empty one, or reset() it.")
    check_convertible(cache, parts)


def _check_cache_has_room(options: Options, parts: ModelParts, item: Item) -> None:
    if len(item.prompts) > 1:
        raise ValueError("`cache` holds one compressed context, and each question would make one.")
    [(prompt, questions)], fed = item.prompts, max(0, options.max_new_tokens - 1)
    needed = len(prompt.tokens) + max((len(x.lead) + fed for x in questions), default=0)
    caches.check_room(needed, caches.capacity(options.cache, parts.window))


# Loading the model by name, where that name may be an adapter's.


def _loading_adapters(auto_class: Any) -> Any:
    """An auto class that also loads the adapters that transformers cannot.

    It keeps the stock class's name, as a saved pipeline looks that up in transformers.
    """
    load = staticmethod(partial(_from_pretrained, auto_class))
    return type(auto_class.__name__, (auto_class,), {"from_pretrained": load})


def _from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    # `pipeline` has resolved the revision for the base. The adapter's is what the caller gave.
    asked = getattr(options.get("revision"), "initial", options.get("revision"))
    adapter = SavedAdapter.find(name, options | {"revision": asked})
    if adapter is None or adapter.holds_its_base:
        return auto_class.from_pretrained(name, **options)
    base_config = adapter.base_config(options.get("trust_remote_code"))
    if adapter.is_for_text_model(base_config):
        auto_class = AutoModelForCausalLM
    model = None if _needs_peft(adapter, base_config) else _without_peft(auto_class, name, options)
    if model is None:
        options |= {"revision": adapter.config.revision, "subfolder": ""}
        model = adapter.applied_to(auto_class.from_pretrained(adapter.base, **options))
    _ADAPTERS[model] = adapter
    return model


def _without_peft(auto_class: Any, name: str, options: dict[str, Any]) -> Any:
    """None if transformers has left a weight of the adapter as it was initialised."""
    model, report = auto_class.from_pretrained(name, **options, output_loading_info=True)
    if missing := report["missing_keys"]:
        log.warning(f"transformers found no {min(missing)} in {name}, so peft loads it again.")
        return None
    return model


def _needs_peft(adapter: SavedAdapter, base_config: Any) -> bool:
    """Any other adapter is left to transformers, so that `pipe.model` is what it would make."""
    from peft import PEFT_TYPE_TO_TUNER_MAPPING

    config = adapter.config
    tuner = PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
    # transformers gives the base the adapter's revision and subfolder, and not its own.
    is_pinned = config.revision or adapter.hub_options.keys() & {"revision", "subfolder"}
    return bool(
        config.is_prompt_learning
        or kind_of(config) in _ONLY_PEFT_LOADS
        or getattr(config, "use_dora", False)
        or getattr(tuner, "uses_shared_state", False)
        or is_pinned
        or adapter.changes_vocabulary(base_config)
    )


def _check_adapters_tokenizer(model: Any, tokenizer: Any, processor: Any) -> None:
    """`transformers.pipeline` loads the base's tokenizer, even if the adapter brings its own."""
    if (adapter := _ADAPTERS.pop(model, None)) is not None:
        adapter.check_is_prompted_as_trained(tokenizer, processor)


_MODEL_CLASSES: Any = tuple(
    map(_loading_adapters, (AutoModelForImageTextToText, AutoModelForCausalLM))
)
PIPELINE_REGISTRY.register_pipeline(TASK, KVPressPipeline, pt_model=_MODEL_CLASSES)
