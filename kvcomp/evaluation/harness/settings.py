"""The model arguments that say how to compress, checked before the model loads."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvcomp.evaluation.options import check_positive
from kvcomp.evaluation.sweep.one_press import configured_press
from kvcomp.evaluation.sweep.plan import PressSpec
from kvcomp.press.base import Press, check_repeatable
from kvcomp.press.scorer import SizedPress


def is_press_option(name: str) -> bool:
    """Such as `press.window_size`, or `+press.key` for one that the config leaves out."""
    return name.lstrip("+").startswith("press.")


@dataclass(frozen=True)
class Settings:
    press: Press | None
    spec: PressSpec
    question_pattern: str | None
    prefill_chunk_size: int | None
    rolling_chunk_size: int

    def __post_init__(self) -> None:
        check_positive("prefill_chunk_size", self.prefill_chunk_size, optional=True)
        check_positive("rolling_chunk_size", self.rolling_chunk_size)
        if self.prefill_chunk_size is not None:
            check_repeatable(self.press, "prefill_chunk_size")
        if self.question_pattern is not None:
            _check_pattern(self.question_pattern)
        elif self.press and (needy := self.press.having("needs_question")):
            raise ValueError(
                f"{type(needy).__name__} needs to know where the question starts. Give "
                "question_pattern."
            )

    @property
    def query_aware(self) -> bool:
        """Whether the question is compressed with its context, so that the press sees it."""
        needs_question = self.press is not None and self.press.having("needs_question") is not None
        return self.question_pattern is None or needs_question

    @property
    def compresses(self) -> bool:
        """A ratio of 0 is a way to ask for the uncompressed model."""
        press, spec = self.press, self.spec
        is_idle = isinstance(press, SizedPress) and not (press.compression_ratio or press.budget)
        return spec.bits is not None or not (press is None or spec.ratio == 0 or is_idle)

    def describe(self) -> dict[str, Any]:
        """For the results file."""
        spec = self.spec
        return {
            "press": spec.name,
            "press_config": spec.config or (None if self.press is None else repr(self.press)),
            "ratio": spec.ratio,
            "budget": spec.budget,
            "bits": spec.bits,
            "query_aware": self.query_aware,
            "question_pattern": self.question_pattern,
            "prefill_chunk_size": self.prefill_chunk_size,
            "rolling_chunk_size": self.rolling_chunk_size,
        }


def chosen_press(
    press: Any, options: Mapping[str, Any], config_dir: str | os.PathLike[str] | None
) -> tuple[Press | None, PressSpec]:
    """`options` has those of `ratio`, `budget`, `bits` and `press.KEY` that were given."""
    if isinstance(press, Press):
        for_configs = [*options, *([] if config_dir is None else ["config_dir"])]
        if unused := [name for name in for_configs if name != "bits"]:
            raise ValueError(
                f"{unused[0]} is for a press that is named by its config. A press object is used "
                f"as it is, so give {type(press).__name__} its settings when you build it."
            )
        bits = configured_press("none", options)[1].bits if options else None
        ratio, budget = (getattr(press, name, None) for name in ("compression_ratio", "budget"))
        return press, PressSpec(type(press).__name__, {}, {}, ratio or None, budget, bits)
    if not (press is None or isinstance(press, str | os.PathLike)):
        raise ValueError(
            f"press must be a config's name, a YAML file or a kvcomp.Press object; got {press!r}."
        )
    config = "none" if press is None else os.fspath(press)
    built, spec = configured_press(config, options, config_dir)
    # A sweep only warns of this, as its other presses may take the size.
    for name in ("ratio", "budget", "bits"):
        if name in options and getattr(spec, name) != options[name]:
            reason = "no press is named" if built is None else f"{spec.name} has a size of its own"
            raise ValueError(f"{name}={options[name]} would have no effect, as {reason}.")
    return built, spec


def _check_pattern(pattern: Any) -> None:
    if not isinstance(pattern, str):
        raise ValueError(f"question_pattern must be text, so put it in quotes; got {pattern!r}.")
    try:
        matches_nothing = re.search(pattern, "") is not None
    except re.error as error:
        raise ValueError(
            f"question_pattern={pattern!r} is no regular expression: {error}."
        ) from None
    if matches_nothing:
        raise ValueError(f"question_pattern={pattern!r} matches empty text, so it marks no place.")
