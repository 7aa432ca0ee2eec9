"""Loading the pipeline's model by name, where that name may be an adapter's."""

import logging
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoModelForCausalLM

from kvcomp.model.adapters import kind_of
from kvcomp.model.saved_adapter import SavedAdapter

log = logging.getLogger(__name__)

# For each model that was just loaded with an adapter, until its pipeline is built.
_ADAPTERS: "WeakKeyDictionary[Any, SavedAdapter]" = WeakKeyDictionary()
# transformers fails on these, or loads them without some of their weights.
_ONLY_PEFT_LOADS = ("ADALORA", "ADAPTION_PROMPT", "ALORA", "POLY", "RANDLORA", "SHADOW", "XLORA")


def loading_adapters(auto_class: Any) -> Any:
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


def check_adapters_tokenizer(model: Any, tokenizer: Any, processor: Any) -> None:
    """`transformers.pipeline` loads the base's tokenizer, even if the adapter brings its own."""
    if (adapter := _ADAPTERS.pop(model, None)) is not None:
        adapter.check_is_prompted_as_trained(tokenizer, processor)
