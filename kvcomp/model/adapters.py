"""What a PEFT wrapper adds to the model inside it."""

from collections.abc import Iterable
from typing import Any

from kvcomp.errors import UnsupportedError


def check_adapters_lie_in_layers(peft_configs: Iterable[Any]) -> None:
    """The engine calls the model inside a PEFT wrapper, and not the wrapper."""
    for config in peft_configs:
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedError(
                f"The peft adapter ({type(config).__name__}) works by changing the model's input, "
                "as prompt tuning, prefix tuning and activated LoRA do, and kvcomp would run the "
                "model without it. Adapters that lie in the layers, such as plain LoRA, work."
            )
