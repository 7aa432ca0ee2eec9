"""Keeping the responses of different settings apart in the file of `--use_cache`.

The harness keys a response by its request's text alone. A second press would be handed the scores
of the first, and so would the stock model. So each setting gets a table of its own in that file.
"""

from importlib.metadata import version
from typing import Any

from lm_eval.models.huggingface import HFLM

from kvcomp.evaluation.harness.settings import Settings
from kvcomp.evaluation.sweep.code_keys import kvcomp_code
from kvcomp.evaluation.sweep.identity import digest
from kvcomp.evaluation.sweep.one_press import press_key
from kvcomp.model.identity import identify
from kvcomp.model.parts import ModelParts

_HFLM_SETTINGS = (
    "add_bos_token",
    "max_length",
    "prefix_token_id",
    "think_end_token",
    "tokenizer_name",
    "truncation",
)


def use_own_table(responses: Any, lm: HFLM, settings: Settings) -> None:
    """`responses` is the `SqliteDict` that the harness reads before it asks the model."""
    table = f"kvcomp_{_key(lm, settings)}"
    type(responses)(responses.filename, tablename=table).close()  # opening it creates it
    responses.tablename = table


def _key(lm: HFLM, settings: Settings) -> str:
    parts = ModelParts.of(lm.model)
    return digest(
        [
            settings.describe() | {"press_config": settings.press and press_key(settings.press)},
            identify(parts),
            parts.root.generation_config.to_json_string(),
            {name: getattr(lm, name) for name in _HFLM_SETTINGS},
            kvcomp_code(),
            [version(name) for name in ("kvcomp", "lm-eval", "transformers")],
        ]
    )
