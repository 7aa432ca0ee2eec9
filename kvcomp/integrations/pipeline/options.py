"""The pipeline's arguments, checked before any work is done."""

from dataclasses import dataclass, field, fields
from typing import Any

from kvcomp.attention.backends import check_backend
from kvcomp.cache.quantization import check_bits
from kvcomp.errors import did_you_mean
from kvcomp.model import calls
from kvcomp.model.generation import sequences_per_question
from kvcomp.press.base import Press, check_is_press, check_repeatable
from kvcomp.press.budget import check_count
from kvcomp.prompt.builder import check_text

_GENERATE_ARGUMENTS = {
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
COMPRESSION_ARGUMENTS = {
    "press",
    "max_context_length",
    "bits",
    "prefill_chunk_size",
    "enable_thinking",
    "use_chat_template",
    "split_special_tokens",
    "backend",
    "cache",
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
    split_special_tokens: bool = True
    backend: str | None = None
    cache: Any = None
    generation: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, arguments: dict[str, Any]) -> "Options":
        own = {item.name for item in fields(cls)} - {"generation"}
        passed_on = {x for x in calls.generation_option_names() if not x.startswith(_NOT_PASSED_ON)}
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
        check_is_press(self.press)
        check_backend(self.backend)
        check_bits(self.bits)
        check_count("max_new_tokens", self.max_new_tokens)
        if self.max_context_length is not None:
            check_count("max_context_length", self.max_context_length, least=1)
        if self.prefill_chunk_size is not None:
            check_count("prefill_chunk_size", self.prefill_chunk_size, least=1)
            check_repeatable(self.press, "prefill_chunk_size")

    @property
    def sees_question(self) -> bool:
        return self.query_aware or bool(self.press and self.press.having("needs_question"))

    def sequences(self, model: Any) -> int:
        """How many answers each question gets."""
        return sequences_per_question(model, self.generation)


def check_names(arguments: dict[str, Any], known: set[str], owner: str) -> None:
    for name in sorted(arguments.keys() - known):
        raise TypeError(f"{owner} takes no argument {name!r}.{did_you_mean(name, known)}")
