"""Asking a compressed context under a selector: its own again after loading, or another one."""

import json
import logging
import os
from dataclasses import replace
from typing import Any

from kvcomp.engine.context import Context
from kvcomp.engine.context_file_index import has_the_form_of
from kvcomp.engine.selection.index import alike_layers, key_of
from kvcomp.integrations.adapter.checks import settings_of
from kvcomp.model.parts import ModelParts
from kvcomp.press.base import Press
from kvcomp.press.selector import SelectorPress

log = logging.getLogger(__name__)


def press_settings(press: Press | None) -> Any:
    """As `Context.press_settings`. Unlike a press's key, they outlast a change to its code."""
    if press is None or press.query_selector is None:
        return None
    return json.loads(json.dumps(settings_of(press), default=os.fspath))


def can_be_asked_under(context: Context, press: Press | None) -> bool:
    """Whether the press has a selector, and nothing more to do to the context."""
    if press is None or press.query_selector is None:
        return False
    return press._stores_all_as_it_is or was_compressed_by(context, press)


def was_compressed_by(context: Context, press: Press) -> bool:
    return _agree(context.press_settings, press_settings(press))


def _agree(saved: Any, now: Any) -> bool:
    """A press may have gained settings since."""
    if isinstance(saved, dict) and isinstance(now, dict):
        return all(name in now and _agree(x, now[name]) for name, x in saved.items())
    if isinstance(saved, list) and isinstance(now, list):
        return len(saved) == len(now) and all(map(_agree, saved, now))
    return saved == now


def lacks_its_selector(context: Context) -> bool:
    return context.index is not None and context.selector is None


def check_has_its_selector(context: Context, name: str) -> None:
    if lacks_its_selector(context):
        raise ValueError(
            f"{name} was saved under {context.selector_name}, which chooses what each query reads. "
            "Pass the same press again as `press`, or any selector that evicts nothing."
        )


def asked_under(
    context: Context, press: SelectorPress, parts: ModelParts, in_16_bits: bool = False
) -> Context:
    """With its own index if the press would make the same. The press is prepared."""
    index, was_saved = context.index, lacks_its_selector(context)
    if (
        index is not None
        and index.made_by == key_of(press)
        and [part.layers for part in index.parts] == alike_layers(press, parts)
        and (not was_saved or has_the_form_of(context, press, parts))
    ):
        return replace(context, selector=press)
    if was_saved:
        log.info(
            f"The index of a saved context is built again for {type(press).__name__}, as it was "
            f"made by {context.selector_name} with other settings, code or devices."
        )
    entries = replace(context, index=None, selector=None).on_devices_of(parts)
    return entries.selected_by(press, parts, in_16_bits)
