"""Keeping the responses of different settings apart in the file of `--use_cache`.

The harness keys a response by its request's text alone. A second press would be handed the scores
of the first, and so would the stock model. So each setting gets a table of its own in that file.
"""

from importlib.metadata import version
from typing import Any

from lm_eval.models.huggingface import HFLM

from kvcomp import keys
from kvcomp.evaluation.harness.settings import Settings
from kvcomp.evaluation.sweep.identity import NO_EFFECT
from kvcomp.model.identity import edits_key, weights_key
from kvcomp.model.parts import ModelParts

_HFLM_SETTINGS = (
    "add_bos_token",
    "max_gen_toks",
    "max_length",
    "mixed_precision_dtype",
    "prefix_token_id",
    "softmax_dtype",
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
    return keys.digest(
        [
            settings.describe() | {"press_config": keys.of_press(settings.press)},
            weights_key(parts),
            edits_key(parts, lm.tokenizer),
            {name: str(getattr(lm, name, None)) for name in _HFLM_SETTINGS},
            keys.of_kvcomp(*NO_EFFECT),
            [version(name).partition("+")[0] for name in ("lm-eval", "torch", "transformers")],
        ]
    )
