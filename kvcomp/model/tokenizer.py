"""Mistral's own tokenizer, in the form that all others have."""

from functools import lru_cache
from typing import Any

from kvcomp.errors import UnsupportedError


def in_standard_form(tokenizer: Any) -> Any:
    """Itself; or for the mistral-common back end, a fast tokenizer that gives the same ids.

    That back end has no character offsets, no chat template as text and no stop strings.
    """
    if not any(base.__name__ == "MistralCommonBackend" for base in type(tokenizer).__mro__):
        return tokenizer
    path = tokenizer._tokenizer_path
    if path.suffix != ".json":
        raise UnsupportedError(
            f"Of mistral-common's tokenizers, kvcomp reads tekken.json, and not {path.name}. "
            "Load this one with AutoTokenizer.from_pretrained(..., mistral_format=False)."
        )
    return _from_tekken(str(path))


@lru_cache(maxsize=2)  # a conversion takes seconds
def _from_tekken(path: str) -> Any:
    from mistral_common.integrations.chat_templates import chat_templates
    from transformers.integrations.mistral import convert_tekken_tokenizer

    # A template file in the same folder is not what mistral-common goes by.
    template = chat_templates.convert_tokenizer_to_chat_template(path)
    converted: Any = convert_tekken_tokenizer(path, template)
    converted.add_bos_token = True
    return converted
