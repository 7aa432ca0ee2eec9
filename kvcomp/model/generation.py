"""What the stock `generate` would make of its arguments, for a loop other than its own."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import GenerationMode

from kvcomp.model.chat import ChatTemplate

# These read nothing but a row's own logits, so one call serves rows of any length.
_HISTORY_FREE = (
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MinPLogitsWarper,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.TypicalLogitsWarper,
)
ASSISTED = "assisted generation"  # as `needs_stock_loop` names prompt lookup and draft models
_COUNTED_ON_THE_HOST = (transformers.EosTokenCriteria, transformers.MaxLengthCriteria)
_NEED_THE_STOCK_LOOP = ("compile_config", "prefix_allowed_tokens_fn", "token_healing")
# Each turns greedy decoding into something else, so it is off unless the caller asks for it.
_OTHER_MODES = (
    "assistant_early_exit",
    "dola_layers",
    "penalty_alpha",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
    "use_mtp",
)
_NO_RULE_OF_DECODING = {
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "max_length",
    "transformers_version",
}


@dataclass(frozen=True)
class StockRules:
    """The logits processors and stopping criteria that `generate` builds for one prompt."""

    processors: Any  # a LogitsProcessorList
    criteria: Any  # a StoppingCriteriaList, but for end tokens, stop strings and the length

    @classmethod
    def of(cls, model: Any, prompt: Tensor, settings: Mapping[str, Any]) -> "StockRules":
        """`prompt` is `[1, tokens]`. `generate` checks the settings, and runs no forward call."""

        def instead_of_decoding(
            model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **_: Any
        ) -> StockRules:
            callers_own = settings.get("stopping_criteria") or ()
            others = [
                x
                for x in stopping_criteria
                if x in callers_own or type(x) not in _COUNTED_ON_THE_HOST
            ]
            return cls(logits_processor, transformers.StoppingCriteriaList(others))

        return model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            custom_generate=instead_of_decoding,
            **{**settings, "stop_strings": None, "use_cache": False},
        )

    @property
    def read_history(self) -> bool:
        return bool(self.criteria) or any(type(x) not in _HISTORY_FREE for x in self.processors)


def end_tokens(model: Any, template: ChatTemplate) -> list[int]:
    """A tuned model's generation config often names only the end token of its base.

    One that names only ids beyond the vocabulary asks, in the usual way, that no answer end early.
    """
    saved = model.generation_config.eos_token_id
    ends = [] if saved is None else torch.as_tensor(saved).flatten().tolist()
    if ends and min(ends) >= max(
        len(template.tokenizer), model.config.get_text_config().vocab_size
    ):
        return ends
    ends += [template.tokenizer.eos_token_id, template.end_of_turn]
    return [token for token in dict.fromkeys(ends) if token is not None]


def only_as_given(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with all else switched off that `generate` would take from the checkpoint or
    from its own defaults. Only the end tokens stay the model's, unless the options name some.
    """
    defaults = model.generation_config._get_default_generation_params()
    saved = generation_option_names() - _NO_RULE_OF_DECODING
    settings = {
        x: defaults.get(x) for x in saved if getattr(model.generation_config, x, None) is not None
    }
    return settings | {"top_k": None, **options}


def settings_for(model: Any, template: ChatTemplate, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for `generate`: plain greedy decoding, unless the options ask for more."""
    settings = dict(options)
    config = settings.pop("generation_config", None)
    if config is not None:
        named = {name: getattr(config, name) for name in generation_option_names()}
        settings = {k: copy.copy(v) for k, v in named.items() if v is not None} | settings
        settings.pop("max_length", None)
        settings.pop("transformers_version", None)
    for name in _OTHER_MODES:
        if getattr(model.generation_config, name, None) is not None:
            settings.setdefault(name, None)
    if not settings.setdefault("do_sample", False):
        settings.setdefault("repetition_penalty", 1.0)
    if settings.setdefault("num_return_sequences", sequences_per_question(model, settings)) == 1:
        settings.setdefault("num_beams", 1)
    ends = options.get("eos_token_id")
    if ends is None:  # those of a `generation_config` may be the checkpoint's, and as incomplete
        given = settings.get("eos_token_id")
        ends = [] if given is None else torch.as_tensor(given).flatten().tolist()
        ends += [token for token in end_tokens(model, template) if token not in ends]
    if ends := torch.as_tensor(ends).flatten().tolist():
        settings |= {"eos_token_id": ends, "pad_token_id": ends[0]}
    return settings | {"cache_implementation": None, "return_dict_in_generate": False}


def sequences_per_question(model: Any, options: Mapping[str, Any]) -> int:
    """A count that the model was saved with holds only where the answers can differ."""
    if (asked := given_option(options, "num_return_sequences")) is not None:
        return asked
    beams = generation_option(model, options, "num_beams") or 1
    differ = beams > 1 or given_option(options, "do_sample")
    return (differ and model.generation_config.num_return_sequences) or 1


def needs_stock_loop(model: Any, settings: Mapping[str, Any]) -> str | None:
    """The mode or argument, if any, that is more than choosing one token after another."""
    config = copy.copy(model.generation_config)
    for name in generation_option_names() & settings.keys():
        setattr(config, name, settings[name])
    mode = config.get_generation_mode(settings.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return mode.value.replace("_", " ")
    return next((name for name in _NEED_THE_STOCK_LOOP if settings.get(name)), None)


def generation_option(model: Any, kwargs: Mapping[str, Any], name: str) -> Any:
    """The value that `model.generate(**kwargs)` will use for an option, if any is set."""
    value = given_option(kwargs, name)
    if value is not None or name in kwargs:
        return value
    return getattr(model.generation_config, name, None)


def given_option(kwargs: Mapping[str, Any], name: str) -> Any:
    """The caller's own value for an option of `generate`, if any."""
    return kwargs[name] if name in kwargs else getattr(kwargs.get("generation_config"), name, None)


def generation_option_names() -> set[str]:
    return {name for name in vars(GenerationConfig()) if not name.startswith("_")}
