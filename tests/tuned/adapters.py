"""A tiny model under each of peft's methods, tuned so that its answers change."""

import warnings

import peft
import torch

from tests.support.tiny import tiny_model

_TARGETS = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
_VIRTUAL = {"num_virtual_tokens": 5}
# What each method needs beside its defaults. The others adapt `_TARGETS`.
_OPTIONS = {
    "PROMPT_TUNING": _VIRTUAL,
    "P_TUNING": {**_VIRTUAL, "encoder_hidden_size": 8},
    "CPT": {
        "cpt_token_ids": [7, 8, 9, 10],
        "cpt_mask": [1, 1, 1, 1],
        "cpt_tokens_type_mask": [1, 2, 3, 4],
    },
    "MULTITASK_PROMPT_TUNING": {**_VIRTUAL, "num_tasks": 2},
    "PREFIX_TUNING": _VIRTUAL,
    "CARTRIDGE": _VIRTUAL,
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2},
    "ADALORA": {**_TARGETS, "total_step": 1},
    "ADAMSS": {**_TARGETS, "r": 8, "num_subspaces": 2},
    "C3A": {**_TARGETS, "block_size": 16},
    "FOURIERFT": {**_TARGETS, "n_frequency": 50},
    "IA3": {**_TARGETS, "feedforward_modules": []},
    "LN_TUNING": {},
    "MISS": {**_TARGETS, "r": 8},
    "POLY": {**_TARGETS, "n_tasks": 2},
    "PSOFT": {**_TARGETS, "r": 4},
    "ROAD": {**_TARGETS, "group_size": 16},
    "SHADOW": {},
    "SHIRA": {**_TARGETS, "r": 4},
    "TRAINABLE_TOKENS": {"token_indices": list(range(60, 100))},
    "VBLORA": {**_TARGETS, "vector_length": 16, "num_vectors": 8},
    "WAVEFT": {**_TARGETS, "n_frequency": 50},
    "XLORA": {"hidden_size": 64},
}
LORA_VARIANTS = {
    "DoRA": {"use_dora": True},
    "rsLoRA": {"use_rslora": True, "lora_dropout": 0.5, "lora_bias": True},
    "embeddings": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "trainable_tokens": {"trainable_token_indices": list(range(60, 100))},
    "modules_to_save": {
        "target_modules": ["q_proj"],
        "modules_to_save": ["embed_tokens", "o_proj"],
    },
    "layer_replication": {"layer_replication": [(0, 2), (1, 3)]},
    "target_parameters": {"target_modules": [], "target_parameters": ["o_proj.weight"]},
}
ALORA = {"alora_invocation_tokens": [9, 10]}
NEED_THE_WRAPPER = {
    "ALORA": "activated LoRA",
    "LILY": "Lily",
    "MULTITASK_PROMPT_TUNING": "multitask prompt tuning",
    "POLY": "Poly",
}
NO_CACHE = {
    "CARTRIDGE": "cartridge",
    "PREFIX_TUNING": "prefix tuning",
    "SHADOW": "ShadowPEFT",
    "XLORA": "X-LoRA",
}
KINDS = [*(kind.value for kind in peft.PeftType), *LORA_VARIANTS, "ALORA"]
HONOURED = [kind for kind in KINDS if kind not in NEED_THE_WRAPPER | NO_CACHE]


def config_of(kind, **options):
    if kind in LORA_VARIANTS or kind == "ALORA":
        kind, options = "LORA", {**LORA_VARIANTS.get(kind, ALORA), **options}
    settings = {"task_type": "CAUSAL_LM", **_OPTIONS.get(kind, _TARGETS), **options}
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind)](**settings)


def tuned_model(kind, base=None, seed=0, **options):
    base = tiny_model(attention="sdpa") if base is None else base
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft has advice on most of these
        return as_if_trained(peft.get_peft_model(base, config_of(kind, **options)))


@torch.no_grad()
def as_if_trained(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()
