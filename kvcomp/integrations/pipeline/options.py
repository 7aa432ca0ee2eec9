"""The pipeline's arguments, checked before any work is done."""

import threading
import warnings
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, fields
from typing import Any

from kvcomp.attention.backend import check_backend
from kvcomp.cache.codecs import check_bits
from kvcomp.errors import did_you_mean
from kvcomp.model.chat import ChatTemplate, template_variables
from kvcomp.model.generation import generation_option_names, given_option, sequences_per_question
from kvcomp.press.base import Press, check_is_press, check_repeatable
from kvcomp.press.budget import check_count
from kvcomp.prompt.builder import check_text
from kvcomp.prompt.messages import tool_schemas

_GENERATE_ARGUMENTS = {
    "assistant_model",
    "generation_config",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
}
# The pipeline owns the cache and returns text, and a length that counts the prompt would differ
# from one batch to the next.
_NOT_PASSED_ON = (
    "output_",
    "return_",
    "cache_",
    "use_cache",
    "max_cache",
    "max_length",
    "min_length",
)
# Scripts pass these, and with these values they ask for what the pipeline does anyway.
_AS_IT_IS = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_logits": False,
    "output_scores": False,
    "return_dict_in_generate": False,
    "return_full_text": False,
    "use_cache": True,
}
_FOR_SAMPLING = (
    "epsilon_cutoff",
    "eta_cutoff",
    "min_p",
    "temperature",
    "top_h",
    "top_k",
    "top_p",
    "typical_p",
)
_FOR_BEAMS = ("early_stopping", "length_penalty")
COMPRESSION_ARGUMENTS = {
    "press",
    "max_context_length",
    "bits",
    "prefill_chunk_size",
    "enable_thinking",
    "chat_template_kwargs",
    "use_chat_template",
    "split_special_tokens",
    "backend",
    "cache",
    "system_prompt",
    "tools",
    "cancel",
}
LIKELIHOOD_ARGUMENTS = (COMPRESSION_ARGUMENTS - {"cache"}) | {
    "question",
    "answer_prefix",
    "query_aware",
    "cuda_graphs",
}


@dataclass(frozen=True)
class Options:
    question: Any = None
    questions: Any = None
    answer_prefix: str = ""
    press: Press | None = None
    max_new_tokens: int = 50
    max_context_length: int | None = None
    prefill_chunk_size: int | None = None
    bits: int | None = None
    query_aware: bool = False
    enable_thinking: bool | None = None  # None: off, or as a compressed context was built
    use_chat_template: bool | None = None  # None: on, or likewise
    chat_template_kwargs: Any = None  # None: no variables, or likewise
    split_special_tokens: bool = True
    backend: str | None = None
    cuda_graphs: bool = True
    cache: Any = None
    system_prompt: str | None = None
    tools: Any = None
    cancel: threading.Event | None = None
    _in_16_bits: bool = False  # as in `PlannedContext`, for a sweep that times its cells
    _only_as_given: bool = False  # the checkpoint has no say in the decoding, as in that sweep
    _press_is_default: bool = False  # it is the pipeline's, and not the call's own
    generation: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> "Options":
        arguments = without_harmless(arguments)
        own = {item.name for item in fields(cls)} - {"generation"}
        passed_on = {x for x in generation_option_names() if not x.startswith(_NOT_PASSED_ON)}
        check_names(arguments, own | passed_on | _GENERATE_ARGUMENTS, "The pipeline")
        given = {name: value for name, value in arguments.items() if value is not None}
        if (length := getattr(given.get("generation_config"), "max_new_tokens", None)) is not None:
            given.setdefault("max_new_tokens", length)
        generation = {name: given.pop(name) for name in given.keys() - own}
        return cls(**given, generation=generation)

    def __post_init__(self) -> None:
        if self.question is not None and self.questions is not None:
            raise ValueError("Give question or questions, not both.")
        if isinstance(self.questions, str | dict | set) or not (
            self.questions is None or hasattr(self.questions, "__len__")
        ):
            raise TypeError("questions must be a list. For one question, use `question`.")
        check_text(self.answer_prefix, "answer_prefix")
        if self.system_prompt is not None:
            check_text(self.system_prompt, "system_prompt")
        if self.tools is not None:
            object.__setattr__(self, "tools", tool_schemas(self.tools))
        variables, thinking = template_variables(self.chat_template_kwargs, self.enable_thinking)
        object.__setattr__(self, "chat_template_kwargs", variables)
        object.__setattr__(self, "enable_thinking", thinking)
        if given_option(self.generation, "token_healing"):
            raise ValueError("token_healing rewrites the prompt, which is compressed by then.")
        check_is_press(self.press)
        check_backend(self.backend)
        check_bits(self.bits)
        if not isinstance(self.cuda_graphs, bool):
            raise TypeError(f"cuda_graphs must be True or False; got {self.cuda_graphs!r}.")
        if self.cancel is not None and not isinstance(self.cancel, threading.Event):
            raise TypeError(f"cancel must be a threading.Event; got {self.cancel!r:.60}.")
        check_count("max_new_tokens", self.max_new_tokens)
        if self.max_context_length is not None:
            check_count("max_context_length", self.max_context_length, least=1)
        if self.prefill_chunk_size is not None:
            check_count("prefill_chunk_size", self.prefill_chunk_size, least=1)
            check_repeatable(self.press, "prefill_chunk_size")

    @property
    def sees_question(self) -> bool:
        return self.query_aware or bool(self.press and self.press.having("needs_question"))

    def check_not_cancelled(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            if (streamer := self.generation.get("streamer")) is not None:
                streamer.end()  # or a thread that reads it would wait for ever
            raise CancelledError("The call was cancelled.")

    def sequences(self, model: Any) -> int:
        """How many answers each question gets."""
        return sequences_per_question(model, self.generation)

    def warn_of_unused(self, model: Any, template: ChatTemplate) -> None:
        settings, unused = self.generation, dict[str, str]()
        samples = given_option(settings, "do_sample")
        if samples is None and settings.get("temperature") != 0:  # which stands for greedy
            unused |= {x: "without do_sample=True" for x in _FOR_SAMPLING if x in settings}
        if (given_option(settings, "num_beams") or 1) == 1 and self.sequences(model) == 1:
            unused |= {x: "without num_beams" for x in _FOR_BEAMS if x in settings}
        if self.enable_thinking and not template.can_think:
            unused["enable_thinking"] = "without a chat template that has this switch"
        if self.chat_template_kwargs and self.use_chat_template is False:
            unused["chat_template_kwargs"] = "with use_chat_template=False"
        if self.use_chat_template and not template.exists:
            unused["use_chat_template"] = "as the tokenizer has no chat template"
        for name, reason in unused.items():
            warnings.warn(f"`{name}` has no effect {reason}.", stacklevel=1)


def without_harmless(arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("output_attentions") is True:  # kvpress's scripts set it for the press's sake
        warnings.warn(
            "`output_attentions` has no effect: the pipeline returns text, and a press computes "
            "the attention weights that it needs.",
            stacklevel=1,
        )
        arguments = arguments | {"output_attentions": False}
    return {
        name: value
        for name, value in arguments.items()
        if not (name in _AS_IT_IS and (value is None or value is _AS_IT_IS[name]))
    }


def check_names(arguments: dict[str, Any], known: set[str], owner: str) -> None:
    for name in sorted(arguments.keys() - known):
        raise TypeError(f"{owner} takes no argument {name!r}.{did_you_mean(name, known)}")
