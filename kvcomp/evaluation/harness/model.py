"""`KVCompLM`: the model that lm-evaluation-harness knows as `kvcomp`."""

import inspect
import logging
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import get_rolling_token_windows
from tqdm import tqdm

from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Answer
from kvcomp.engine.sampling import Likelihood
from kvcomp.errors import Failure, UnsupportedError
from kvcomp.evaluation.harness.arguments import (
    Settings,
    check_adapters_tokenizer,
    check_arguments,
    check_max_length,
    chosen_press,
    explaining_unknown,
    is_press_option,
)
from kvcomp.evaluation.harness.requests import (
    ContextTokens,
    Generation,
    HarnessTemplate,
    Item,
    PromptSplitter,
    RequestError,
    checking_request,
    naming_documents,
    requests_of,
)
from kvcomp.evaluation.harness.responses import CacheSizes, Effect, use_own_table
from kvcomp.evaluation.option_checks import check_positive
from kvcomp.model.config import check_supported, position_limit
from kvcomp.model.parts import ModelParts
from kvcomp.model.peft_adapters import (
    active_configs,
    check_runs_in_engine,
    virtual_token_count,
    virtual_tokens,
)
from kvcomp.press.base import Press, check_repeatable, prepare_press
from kvcomp.prompt.encoder import shared_start

log = logging.getLogger(__name__)

# The texts of a context and its continuation, and then the ids of each.
_EncodedPair = tuple[tuple[str, str], list[int], list[int]]


class KVCompLM(HFLM):
    """The harness's `HFLM` loads the model and tokenises, and kvcomp's engine does the rest.

        lm = KVCompLM("HuggingFaceTB/SmolLM2-135M-Instruct", press="snapkv", ratio=0.5)
        lm_eval.simple_evaluate(lm, tasks=["hellaswag"])

    `arguments` are a press config's options, such as `press.window_size`, and those of `HFLM`.
    A press object is used as it is, so it takes no `ratio`, `budget` or such option. `batch_size`
    counts prompts, each with all its choices. See docs/lm-eval.md.
    """

    def __init__(
        self,
        pretrained: Any = None,
        *,
        press: str | os.PathLike[str] | Press | None = None,
        ratio: float | None = None,
        budget: int | None = None,
        bits: int | None = None,
        config_dir: str | os.PathLike[str] | None = None,
        question_pattern: str | None = None,
        prefill_chunk_size: int | None = None,
        rolling_chunk_size: int = 256,
        cuda_graphs: bool = True,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        sizes = {"ratio": ratio, "budget": budget, "bits": bits}
        options = {name: size for name, size in sizes.items() if size is not None}
        options |= {name: arguments.pop(name) for name in list(arguments) if is_press_option(name)}
        if isinstance(pretrained, os.PathLike):
            pretrained = os.fspath(pretrained)
        if chat_template_kwargs is not None:  # the harness has another name for them
            arguments["chat_template_args"] = chat_template_kwargs | (
                arguments.get("chat_template_args") or {}
            )
        own_names = list(inspect.signature(KVCompLM).parameters)
        check_arguments(pretrained, arguments, own_names)
        if not isinstance(cuda_graphs, bool):
            raise ValueError(f"cuda_graphs must be true or false; got {cuda_graphs!r}.")
        self._cuda_graphs = cuda_graphs
        self._most_prompts = _most_prompts(batch_size, max_batch_size)
        self._settings = Settings(
            *chosen_press(press, options, config_dir),
            question_pattern,
            prefill_chunk_size,
            rolling_chunk_size,
        )
        self._sizes: dict[str, CacheSizes] = defaultdict(CacheSizes)  # by kind of request

        with explaining_unknown(arguments, own_names):
            super().__init__(pretrained, batch_size=batch_size, **arguments)
        self._check_model()
        self._template = HarnessTemplate(self)
        if arguments.get("peft"):
            check_adapters_tokenizer(self.tokenizer, arguments)
        if self._settings.press is not None:
            prepare_press(self._settings.press, self._parts.root)
        if self._most_prompts == 1 and self._parts.input_device.type == "cuda":
            log.warning("batch_size is 1, which leaves a GPU mostly idle. Give --batch_size auto.")

    def _check_model(self) -> None:
        """Unless `max_length` was given, it leaves room for an adapter's virtual tokens."""
        self._parts = ModelParts.of(self.model)  # its attention may have been replaced since
        configs = active_configs(self._parts)
        check_runs_in_engine(configs)
        virtual = sum(map(virtual_token_count, configs))
        limit = position_limit(self._parts.decoder.config)
        if virtual and limit is not None and not self._max_length:  # type: ignore[has-type]
            self._max_length = min(self.max_length, limit - virtual)
        check_max_length(self._parts, self.max_length, virtual)

    def _get_backend(self, config: Any, *args: Any, **kwargs: Any) -> None:
        """`HFLM` calls this once it has the model's config, and before it loads the weights."""
        check_supported(f"The pretrained model ({config.model_type})", config)
        super()._get_backend(config, *args, **kwargs)

    # The three kinds of request.

    def loglikelihood(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """The harness tokenises the requests, and hands them to `_loglikelihood_tokens`."""
        self._scoring = Effect(self._settings, "loglikelihood", requests, self.cache_hook)
        with naming_documents(requests):
            return super().loglikelihood(requests, disable_tqdm)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """A token that joins the context's last characters to the continuation's first is scored.

        `HFLM` leaves such a token out. We do as it does where that loses only white space.
        """
        context = self._template.up_to_answer(context)
        ids, scored = super()._encode_pair(context, continuation)
        if scored and self.tok_decode(scored, False).strip() == continuation.strip():
            return ids, scored
        whole = self.tok_encode(context + continuation)
        count = len(shared_start(ids, whole))
        return whole[:count] or [self.prefix_token_id], whole[count:]

    def _loglikelihood_tokens(
        self, requests: Sequence[_EncodedPair], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        splitter = PromptSplitter(self._settings, self._template.chat, self.tok_encode)
        items = []
        for number, request in enumerate(requests):
            with checking_request(number):
                items.append(self._continuation_item(number, request, splitter))
        splitter.warn_of_truncation()
        effect = self._scoring
        effect.check_reach(
            ((item, 1, item.context.is_compressed) for item in items),
            "Most requests have no context for a press to compress. Give the task a prompt or "
            "--num_fewshot, or make it a loglikelihood_rolling task.",
        )
        prompts = Counter(context for (context, _), _, _ in requests if context)
        choices = max(prompts.values(), default=1)
        results = [(0.0, False)] * len(requests)
        for index, answer in self._answers(effect, items, disable_tqdm, choices):
            texts, _, continuation = requests[index]
            likelihood = _of_last_tokens(answer, len(continuation))
            results[index] = likelihood.total, all(likelihood.is_greedy)
            effect.store(texts, results[index])
            del answer  # it holds a context
        return results

    def _continuation_item(self, number: int, pair: _EncodedPair, splitter: PromptSplitter) -> Item:
        (text, continuation_text), ids, continuation = pair
        if not (ids and 0 < len(continuation) <= self.max_length):
            raise ValueError(
                f"A continuation needs a token before it, and from 1 to max_length="
                f"{self.max_length} tokens of its own. {continuation_text!r:.60} has "
                f"{len(continuation)}, after {len(ids)}."
            )
        room = self.max_length + 1 - len(continuation)  # its last token is never fed
        if min(len(ids), room) == 1:
            whole = ContextTokens.to_score([ids[-1], *continuation], is_compressed=False)
            return Item(number, whole)
        return Item(number, *splitter.split(text, ids, room, continuation))

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """A window has no context apart from its text, so that is compressed chunk by chunk."""
        if (press := self._settings.press) is not None and press.query_selector is not None:
            raise UnsupportedError(
                f"{self._settings.spec.name} chooses what questions and answers read. A perplexity "
                "task's text is all prefill, so the selector would have no effect on its score."
            )
        check_repeatable(press, "a perplexity task, whose text is read in chunks")
        items, counts = [], []  # for each window
        for number, request in enumerate(_tokenising(requests, disable_tqdm)):
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            for fed, scored in windows:
                window = ContextTokens.to_score([*fed, scored[-1]], is_compressed=True)
                items.append(Item(number, window))
                counts.append(len(scored))
        chunk = self._settings.rolling_chunk_size
        effect = Effect(self._settings, "loglikelihood_rolling", requests, self.cache_hook)
        effect.check_reach(
            ((x, count, len(x.context) > chunk) for x, count in zip(items, counts, strict=True)),
            f"Most tokens are in texts that fit into one chunk of rolling_chunk_size={chunk}, and "
            "would be scored before any press runs. Lower it.",
        )
        totals: list[list[float]] = [[] for _ in requests]
        window_counts = Counter(item.number for item in items)
        with naming_documents(requests):
            for index, answer in self._answers(effect, items, disable_tqdm):
                number = items[index].number
                totals[number].append(_of_last_tokens(answer, counts[index]).total)
                if len(totals[number]) == window_counts[number]:
                    effect.store(requests[number].args, math.fsum(totals[number]))
                del answer
        return list(map(math.fsum, totals))

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        results = [""] * len(requests)
        effect = Effect(self._settings, "generate_until", requests, self.cache_hook)
        with naming_documents(requests):
            items, generations = self._generation_items(requests, disable_tqdm)
            for index, answer in self._answers(effect, items, disable_tqdm):
                text = results[index] = generations[index].text(answer.ids)
                if items[index].seed is None:  # a sampled answer is not to be used again
                    effect.store(requests[index].args, text)
                del answer
        return results

    def _generation_items(
        self, requests: Sequence[Instance], disable_tqdm: bool
    ) -> tuple[list[Item], list[Generation]]:
        splitter = PromptSplitter(self._settings, self._template.chat, self._encode_prompt)
        by_arguments: dict[str, Generation] = {}
        items, generations = [], []
        for number, request in enumerate(_tokenising(requests, disable_tqdm)):
            text, gen_kwargs = request.args
            with checking_request(number):
                opened = self._template.reasoning_opened_in(text)
                if (key := repr((gen_kwargs, opened))) not in by_arguments:
                    by_arguments[key] = Generation(self, self._parts, gen_kwargs, opened)
                generations.append(by_arguments[key])
                items.append(self._generation_item(number, text, by_arguments[key], splitter))
        splitter.warn_of_truncation()
        return items, generations

    def _generation_item(
        self, number: int, text: str, generation: Generation, splitter: PromptSplitter
    ) -> Item:
        if len(ids := self._encode_prompt(text)) < 2:
            raise UnsupportedError(
                f"The prompt {text!r} is too short to generate from: kvcomp needs one token as the "
                "context, and one to follow it."
            )
        decoding = generation.decoding(min(len(ids), generation.prompt_room))
        context, question = splitter.split(text, ids, generation.prompt_room)
        return Item(number, context, question, decoding=decoding, seed=decoding.new_seed())

    def _encode_prompt(self, text: str) -> list[int]:
        """For generation, `HFLM` has other rules for the first token than in `tok_encode`."""
        return self.tok_batch_encode([text], truncation=self.truncation)[0][0].tolist()

    def _answers(
        self, effect: Effect, items: Sequence[Item], disable_tqdm: bool, rows_per_prompt: int = 1
    ) -> Iterator[tuple[int, Answer]]:
        """Each call has an engine of its own, as the weights may be trained between calls."""
        self._check_model()
        # With `keep_going`, the engine finds out which request of a batch is at fault.
        engine = Engine(
            self._parts, keep_going=True, cuda_graphs=self._cuda_graphs, counts_reads=True
        )
        max_rows = None if self._most_prompts is None else self._most_prompts * rows_per_prompt
        kind, sizes = effect.kind, self._sizes[effect.kind]
        requests = requests_of(self._settings, items, virtual_tokens(self._parts))
        with tqdm(total=len(items), desc=f"Running {kind} requests", disable=disable_tqdm) as bar:
            for request, answer in engine.generate(requests, max_rows):
                index, is_first_on_context = request.tag
                if isinstance(answer, Failure):
                    cause = RuntimeError(answer.traceback)
                    raise RequestError(items[index].number, answer.message) from cause
                bar.update()
                sizes.add(answer, is_first_on_context)
                effect.note(items[index], answer)
                yield index, answer
                del request, answer  # they hold a context
        effect.check_shown()
        sizes.changed.update(effect.changed)

    # What the harness records.

    def __getattribute__(self, name: str) -> Any:
        """`CachingLM` looks a method up before it reads its file. The model may have changed."""
        is_request = name in ("loglikelihood", "loglikelihood_rolling", "generate_until")
        if is_request and self.cache_hook.dbdict is not None:
            use_own_table(self.cache_hook.dbdict, self, self._settings)
        return super().__getattribute__(name)

    def get_model_info(self) -> dict[str, Any]:
        """The harness merges this into the `config` of its results."""
        measured = {kind: x.describe() for kind, x in self._sizes.items() if x.contexts}
        own = {"version": version("kvcomp"), **self._settings.describe(), "measured": measured}
        return super().get_model_info() | {"kvcomp": own}


def _most_prompts(batch_size: int | str, max_batch_size: int | None) -> int | None:
    """None leaves it to the engine, which goes by the free memory."""
    check_positive("max_batch_size", max_batch_size, optional=True)
    if re.fullmatch(r"auto(:\d+)?", str(batch_size)):
        return max_batch_size
    if not str(batch_size).isdecimal() or int(batch_size) < 1:
        raise ValueError(f"batch_size must be auto or a number from 1 up; got {batch_size!r}.")
    return int(batch_size)


def _tokenising(requests: Sequence[Instance], disable_tqdm: bool) -> Iterable[Instance]:
    """Thousands of long prompts take minutes."""
    return tqdm(requests, desc="Tokenizing inputs", disable=disable_tqdm)


def _of_last_tokens(answer: Answer, count: int) -> Likelihood:
    """From a request with a continuation, or from a text that was scored as it streamed."""
    whole = answer.likelihood or answer.context.likelihood
    assert whole is not None
    return Likelihood(whole.log_probabilities[-count:], whole.is_greedy[-count:])
