"""A folder or a hub repository that holds a PEFT adapter, and only names its base model."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import find_adapter_config_file, is_peft_available

from kvcomp.model.chat_template import ChatTemplate

_HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "proxies")
# peft saves the whole table with an adapter whose training added tokens.
_VOCABULARY_TABLE = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


@dataclass(frozen=True, eq=False)
class SavedAdapter:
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
