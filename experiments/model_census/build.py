"""A tiny random model of a family. Nothing is downloaded."""

import copy
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from experiments.model_census.configs import tiny_config

MOST_PARAMETERS = 30_000_000


def tiny_model(model_type: str) -> Any:
    """With the attention that a user gets by default, and so kvcomp's default back end."""
    config = tiny_config(AutoConfig.for_model(model_type))
    if (size := _without_weights(config).num_parameters()) > MOST_PARAMETERS:
        raise ValueError(f"The rules leave it {size:,} parameters.")
    torch.manual_seed(0)
    return _from_config(config)


def full_size_outline(model_type: str) -> Any:
    """The family's default model, on the meta device. It cannot run, but it can be refused."""
    return _without_weights(AutoConfig.for_model(model_type))


def eager_twin(model: Any) -> Any:
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    return twin


@torch.no_grad()
def draw_weights(model: Any, deviation: float) -> None:
    """As `initializer_range` would, which some families ignore and others apply only in part.

    A gate or a projection that starts at zero would hide attention, and so is drawn too.
    """
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim > 1 or not weight.any():
            weight.normal_(0, deviation, generator=generator)


def _without_weights(config: Any) -> Any:
    with torch.device("meta"):
        return _from_config(config)


def _from_config(config: Any) -> Any:
    return AutoModelForCausalLM.from_config(copy.deepcopy(config)).float().eval()
