"""PEFT adapters: which ones kvcomp can honour, what they add to a model, and loading a saved one.

The engine calls the transformers model inside a PEFT wrapper, and never the wrapper. An adapter
that lies in the layers runs there by itself. Virtual tokens are read from the wrapper, and become
the start of each prompt. Any other kind needs the wrapper's own `forward`, and is refused.

peft is optional, so it is imported only to load a saved adapter.
"""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import find_adapter_config_file, is_peft_available

from kvcomp.errors import UnsupportedError
from kvcomp.model.calls import evaluating, modules_in_training
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts

# By peft's name for the method. Each of these maps a token's state with no look at other tokens.
_IN_LAYERS = {
    "ADALORA", "ADAMSS", "ADAPTION_PROMPT", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT",
    "FROD", "GLORA", "GRALORA", "HIRA", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS",
    "OFT", "OSF", "PACA", "PEANUT", "PSOFT", "PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING",
    "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT",
}  # fmt: skip
_VIRTUAL_TOKENS = {"PROMPT_TUNING", "P_TUNING", "CPT"}
# These work under `with press(model)`, where the caller runs the wrapper.
_NEED_THE_WRAPPER = {
    "ALORA": "activated LoRA, which the wrapper switches on where it finds the invocation tokens",
    "LILY": "Lily, whose routers average over all tokens of a call, so rows would mix",
    "MULTITASK_PROMPT_TUNING": "multitask prompt tuning, which needs task_ids for each row",
    "POLY": "Poly, which needs task_ids for each row",
}
_NO_CACHE_TO_COMPRESS = {
    "CARTRIDGE": "a cartridge, which swaps the cache for one that holds its trained entries",
    "PREFIX_TUNING": "prefix tuning, which swaps the cache for one that holds its trained entries",
    "SHADOW": "ShadowPEFT, which runs a second network with a cache of its own",
    "XLORA": "X-LoRA, which runs the model twice for each call, and keeps no cache",
}

_HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "proxies")
# peft saves the whole table with an adapter whose training added tokens.
_VOCABULARY_TABLE = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


def kind_of(config: Any) -> str:
    """peft's name for the method, but activated LoRA has one of its own."""
    if getattr(config, "alora_invocation_tokens", None):
        return "ALORA"
    return str(getattr(config.peft_type, "value", config.peft_type))


def check_runs_in_engine(configs: Iterable[Any]) -> None:
    """For the pipeline, sweeps and lm-evaluation-harness."""
    for config in configs:
        check_can_be_pressed([config])
        name, kind = type(config).__name__, kind_of(config)
        if kind in _NEED_THE_WRAPPER:
            raise UnsupportedError(
                f"This peft adapter ({name}) is {_NEED_THE_WRAPPER[kind]}. The pipeline, sweeps "
                "and lm-evaluation-harness cannot run it. Call the wrapper's own `generate` under "
                "`with press(model)`."
            )
        if config.is_prompt_learning:
            if kind not in _VIRTUAL_TOKENS or config.task_type != "CAUSAL_LM":
                raise UnsupportedError(
                    f"This peft adapter ({name}, with task_type={config.task_type}) changes the "
                    "model's input in a way that kvcomp does not know. It knows prompt tuning, "
                    'p-tuning and CPT, with task_type="CAUSAL_LM".'
                )
        elif kind not in _IN_LAYERS:
            raise UnsupportedError(
                f"kvcomp does not know this peft adapter ({name}). It would run the adapted layers "
                "without the wrapper, which may give other answers. Merge the adapter with "
                "merge_and_unload(), or call the wrapper's `generate` under `with press(model)`."
            )


def check_can_be_pressed(configs: Iterable[Any]) -> None:
    for config in configs:
        if (what := _NO_CACHE_TO_COMPRESS.get(kind_of(config))) is not None:
            raise UnsupportedError(
                f"This peft adapter ({type(config).__name__}) is {what}. kvcomp cannot compress "
                "such a model. docs/tuned-models.md lists the adapters that work."
            )


def peft_wrappers(parts: ModelParts) -> list[Any]:
    """The `PeftModel`s around the model, outermost first, whether they are switched on or not."""
    outside = takewhile(lambda module: module is not parts.root, parts.outermost.modules())
    return [module for module in outside if is_peft_wrapper(module)]


def is_peft_wrapper(module: Any) -> bool:
    return hasattr(type(module), "active_peft_config")  # instances pass unknown names on


def adds_virtual_tokens(wrapper: Any) -> bool:
    """Whether its next call puts something before the input, as embeddings or as cache entries."""
    return _is_on(wrapper) and bool(wrapper.active_peft_config.is_prompt_learning)


def _is_on(wrapper: Any) -> bool:
    return not getattr(wrapper, "_adapters_disabled", False)


def active_configs(parts: ModelParts) -> list[Any]:
    """Of the adapters that are switched on. transformers can load one without any wrapper."""
    configs = [x.active_peft_config for x in peft_wrappers(parts) if _is_on(x)]
    if in_layers := getattr(parts.root, "peft_config", None):
        names = {name for _, name in layers_in_force(parts)}
        configs += [config for name, config in in_layers.items() if name in names]
    return list({id(config): config for config in configs}.values())


def layers_in_force(parts: ModelParts) -> Iterator[tuple[nn.Module, str]]:
    """Each adapted layer, with the name of each adapter that is switched on in it."""
    for module in parts.root.modules():
        is_tuned = isinstance(getattr(type(module), "disable_adapters", None), property)
        if is_tuned and not module.disable_adapters:
            for name in module.active_adapters:
                yield module, name


def virtual_token_count(config: Any) -> int:
    return int(config.num_virtual_tokens) if config.is_prompt_learning else 0


@torch.inference_mode(False)  # CPT writes to its weights as it is read
@torch.no_grad()
def virtual_tokens(parts: ModelParts) -> Tensor | None:
    """`[tokens, width]`: the embeddings that the wrappers put before any input, if there are any.

    They are read anew each time, as the caller may train or switch the adapter between calls.
    """
    found = []
    for wrapper in filter(adds_virtual_tokens, reversed(peft_wrappers(parts))):
        check_runs_in_engine([wrapper.active_peft_config])
        with evaluating(modules_in_training(wrapper.prompt_encoder)):
            found.append(wrapper.get_prompt(batch_size=1)[0].to(parts.input_device))
    return torch.cat(found) if found else None


@dataclass(frozen=True, eq=False)
class SavedAdapter:
    """A folder or a hub repository that holds an adapter, and only names its base model."""

    name: str
    config: Any  # peft's
    folder: Path  # for a repository, its snapshot in the hub's cache
    hub_options: dict[str, Any]

    @classmethod
    def find(cls, name: str, options: Mapping[str, Any]) -> "SavedAdapter | None":
        """None for a model without an adapter. `options` are those of `from_pretrained`."""
        hub_options = {key: options[key] for key in _HUB_OPTIONS if options.get(key)}
        if (file := find_adapter_config_file(name, **hub_options)) is None:
            return None
        if not is_peft_available():  # transformers would load the base alone, without a word
            raise ImportError(f"{name} holds a peft adapter. Run `pip install peft` to load it.")
        import peft

        folder = Path(file).parent
        try:
            config = peft.PeftConfig.from_pretrained(str(folder))
        except KeyError as error:
            raise ValueError(
                f"The peft_type in {file} is {error}, which peft {peft.__version__} does not know. "
                "Check its spelling, or upgrade peft."
            ) from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"peft cannot read {file}. {error}") from error
        return cls(name, config, folder, hub_options)

    @property
    def holds_its_base(self) -> bool:
        """Whether a whole model is saved in the same folder. transformers then loads both."""
        return os.path.isfile(os.path.join(self.name, "config.json"))

    @property
    def base(self) -> str:
        if not (name := self.config.base_model_name_or_path):
            raise ValueError(
                f"The adapter in {self.name} names no base model. Set base_model_name_or_path in "
                "its adapter_config.json."
            )
        return os.path.expanduser(name)

    def own_tokenizer(self, trust_remote_code: bool = False) -> Any:
        """The one saved with the adapter, or None. It may have new tokens or another template."""
        if self._file("tokenizer_config.json") is None:
            return None
        return transformers.AutoTokenizer.from_pretrained(
            self.name, trust_remote_code=trust_remote_code, **self.hub_options
        )

    @property
    def has_processor(self) -> bool:
        return any(map(self._file, ("processor_config.json", "preprocessor_config.json")))

    def check_is_prompted_as_trained(
        self, tokenizer: Any, processor: Any = None, base: str | None = None
    ) -> None:
        """Refuse the base's tokenizer or processor, where the adapter was saved with another."""
        file = self._file("chat_template.jinja")
        saved = None if file is None else Path(file).read_text(encoding="utf-8")
        if getattr(tokenizer, "name_or_path", None) == (base or self.base):
            own = self.own_tokenizer()
            if own is not None and _traits(own) != _traits(tokenizer):
                raise self._prompted_otherwise(f"Pass tokenizer={self.name!r}.")
            if own is None and saved not in (None, tokenizer.chat_template):
                raise self._prompted_otherwise("Save the whole tokenizer in the adapter's folder.")
        # Where a processor has a chat template, that is the one in use.
        inner = getattr(processor, "tokenizer", None)
        rules = getattr(inner, "name_or_path", None) == self.base and processor.chat_template
        if rules and saved not in (None, rules, processor.tokenizer.chat_template):
            way = f"Save the processor in its folder, and pass processor={self.name!r}."
            raise self._prompted_otherwise(way)

    def _prompted_otherwise(self, way: str) -> ValueError:
        return ValueError(
            f"The adapter in {self.name} was saved with other tokens or another chat template "
            f"than its base, whose tokenizer would be used. {way}"
        )

    def _file(self, name: str) -> str | None:
        return transformers.utils.cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, **self.hub_options
        )

    def base_config(self, trust_remote_code: bool | None) -> Any:
        options = {k: x for k, x in self.hub_options.items() if k not in ("revision", "subfolder")}
        try:
            return transformers.AutoConfig.from_pretrained(
                self.base, revision=self.config.revision, trust_remote_code=trust_remote_code,
                **options,
            )  # fmt: skip
        except OSError as error:
            raise OSError(
                f"{self.name} is an adapter for {self.base}, as base_model_name_or_path says in "
                f"its adapter_config.json, and that model cannot be loaded. {error}"
            ) from error

    @cached_property
    def _rows(self) -> dict[str, int]:
        """The first dimension of each saved weight."""
        from peft import load_peft_weights

        weights = load_peft_weights(self.name, device="cpu", **self.hub_options)
        return {key: len(weight) for key, weight in weights.items() if weight.ndim}

    def is_for_text_model(self, base_config: Any) -> bool:
        """A checkpoint with a vision tower can be loaded without it, under other layer names."""
        return (
            type(base_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            and not self.config.is_prompt_learning
            and not any("language_model" in key for key in self._rows)
        )

    @property
    def vocabulary_size(self) -> int | None:
        """The rows of the embedding table that was saved with the adapter, if one was."""
        return next((x for key, x in self._rows.items() if _VOCABULARY_TABLE.search(key)), None)

    def changes_vocabulary(self, base_config: Any) -> bool:
        return self.vocabulary_size not in (None, base_config.get_text_config().vocab_size)

    def applied_to(self, base: Any) -> Any:
        """The base model inside peft's wrapper, ready for inference."""
        from peft import PeftModel

        if self.changes_vocabulary(base.config):
            base.resize_token_embeddings(self.vocabulary_size, mean_resizing=False)
        with warnings.catch_warnings():  # peft goes on with those weights as they were initialised
            warnings.filterwarnings("error", message="(?s).*missing adapter keys")
            try:
                # peft would read the adapter's file onto the first GPU, whichever the model is on.
                return PeftModel.from_pretrained(
                    base, self.name, torch_device="cpu", **self.hub_options
                ).eval()
            except UserWarning as warning:
                if "missing adapter keys" not in str(warning):
                    raise
                raise self.mismatch(f"{warning!s:.300}") from None

    def mismatch(self, detail: str) -> LookupError:
        """After a `ValueError`, `transformers.pipeline` would load it again, without this check."""
        return LookupError(f"The adapter in {self.name} does not fit {self.base}. {detail}")


def _traits(tokenizer: Any) -> tuple[Any, ...]:
    template = ChatTemplate(tokenizer)
    standard = template.tokenizer
    return standard.get_vocab(), standard.chat_template, standard.eos_token, template.start_ids
