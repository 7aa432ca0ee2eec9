"""A task's generation settings for the engine, and the engine's tokens as the task's answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)

from kvcomp.engine.sampling import Decoding
from kvcomp.errors import UnsupportedError
from kvcomp.evaluation.sweep.final_answer import ReplyReader
from kvcomp.model.parts import ModelParts
from kvcomp.model.reasoning import Marks
from kvcomp.model.tokenizer import in_standard_form

# The engine ignores these in a model's own generation config, and `HFLM` follows them.
_FROM_THE_MODEL = ("repetition_penalty", "num_beams")


class _HarnessDecoding(Decoding):
    stops_only_in_answer = True


class Generation:
    """For the requests that have the same `gen_kwargs`, which mean what they do to `HFLM`.

    `opened` has the marks of the reasoning that their prompts end within, if they do.
    """

    def __init__(
        self, lm: HFLM, parts: ModelParts, gen_kwargs: Mapping[str, Any], opened: Marks | None
    ) -> None:
        self._lm, self._parts, self._opened = lm, parts, opened
        self._tokenizer = in_standard_form(lm.tokenizer)
        self._reader = ReplyReader(self._tokenizer)
        think_end = lm.think_end_token  # text, a token's id or None
        if isinstance(think_end, int):
            think_end = self._tokenizer.decode([think_end])
        self._reasoning_end = think_end or (opened[1] if opened else None)
        options = dict(normalize_gen_kwargs(dict(gen_kwargs), lm.max_gen_toks))
        stops = handle_stop_sequences(options.pop("until"), eos=lm.tokenizer.eos_token)
        self._stops = [stop for stop in stops if stop]
        self._max_new_tokens = options.pop("max_gen_toks")
        self._max_total = options.pop("max_length", None)  # of the prompt and the answer
        self.prompt_room: int = lm.max_length - self._max_new_tokens
        if self._max_new_tokens < 1 or self.prompt_room < 2:
            raise ValueError(
                f"max_gen_toks must be at least 1, and leave a prompt two of max_length="
                f"{lm.max_length} tokens; got {self._max_new_tokens}."
            )
        if options.setdefault("num_return_sequences", 1) != 1:
            raise UnsupportedError(
                "num_return_sequences is not supported. For several samples, give the task repeats."
            )
        if not options["do_sample"]:
            options.pop("temperature", None)
        for name in _FROM_THE_MODEL:
            if (value := getattr(parts.root.generation_config, name, None)) is not None:
                options.setdefault(name, value)
        self._options = options | {"stop_strings": self._stops or None}
        self._decodings: dict[int, Decoding] = {}

    def decoding(self, prompt_length: int) -> Decoding:
        count = self._max_new_tokens
        if self._max_total is not None and (count := self._max_total - prompt_length) < 1:
            raise ValueError(
                f"The task's max_length={self._max_total} leaves no room after a prompt of "
                f"{prompt_length} tokens. Give max_gen_toks in its place."
            )
        if count not in self._decodings:
            self._decodings[count] = _HarnessDecoding(
                self._parts, self._tokenizer, count, self._options, None, self._reasoning_end
            )
        return self._decodings[count]

    def text(self, ids: Sequence[int]) -> str:
        """What follows any reasoning, up to the first stop string."""
        think_end = self._lm.think_end_token
        if think_end is None and (
            self._opened or self._reader.reasoning.opened_by(self._tokenizer.decode(ids))
        ):
            prompt_end = self._opened[0] if self._opened else ""
            return self._reader.read(ids, prompt_end, self._stops).final_answer
        if not isinstance(think_end, int):
            return postprocess_generated_text(self._lm.tok_decode(ids), self._stops, think_end)
        start = max((place + 1 for place, x in enumerate(ids) if x == think_end), default=0)
        answer = self._lm.tok_decode(ids[start:]).lstrip()
        return postprocess_generated_text(answer, self._stops, None)
