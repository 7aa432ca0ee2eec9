"""Tiny random models, and a byte-level tokenizer for them. Nothing here downloads."""

import torch
import transformers

import kvcomp
from kvcomp.conformance.trial import SIZES, SPECIAL
from kvcomp.conformance.trial import TEMPLATE as TEMPLATE
from kvcomp.conformance.trial import tiny_tokenizer as tiny_tokenizer

VOCABULARY = SIZES["vocab_size"]
_MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
_EXPERTS = {"num_experts_per_tok": 2}
_SHARED_KV = {
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 3,
    "layer_types": [*_MIXED, "full_attention", "full_attention"],
    "sliding_window": 12,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
    "initializer_range": 0.1,  # q and k are normed and not scaled, so attention is sharp anyway
}
_LATENT = {
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "head_dim": None,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 3,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, **_EXPERTS},
    "phi3": {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 8192},
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gemma3_text": {"sliding_window": 12, "layer_types": _MIXED, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": 12, "layer_types": _MIXED, "num_local_experts": 4, **_EXPERTS},
    "olmo2": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "head_dim": None},
    "gpt_bigcode": {"multi_query": True, "head_dim": None, "num_key_value_heads": None},
    "qwen3_5_text": {
        # At 0.2 the stock recurrent layers drift 1e-4 with a cache. A q-norm keeps attention sharp.
        "initializer_range": 0.1,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "gemma3n_text": {
        **_SHARED_KV,
        "activation_sparsity_pattern": [0.0] * 5,
        "laurel_rank": 8,
        "altup_num_inputs": 2,
    },
    "gemma4_text": {
        **_SHARED_KV,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "llama4_text": {
        "attention_chunk_size": 22,
        "no_rope_layers": [1, 0, 1],
        "floor_scale": 7,
        "attn_scale": 0.2,
        "intermediate_size_mlp": 16,
        "moe_layers": [],
    },
    "deepseek_v2": _LATENT,
    "deepseek_v3": {**_LATENT, "q_lora_rank": 24},
}


def tiny_config(family="llama", **overrides):
    settings = {**SIZES, **FAMILIES.get(family, {}), **overrides}
    return transformers.AutoConfig.for_model(
        family, **{name: value for name, value in settings.items() if value is not None}
    )


def tiny_model(family="llama", attention="eager", seed=0, **overrides):
    torch.manual_seed(seed)
    config = tiny_config(family, **overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.float().eval()


def tiny_pipeline(model=None, tokenizer=None, **arguments):
    model = tiny_model(attention="sdpa") if model is None else model
    tokenizer = tiny_tokenizer() if tokenizer is None else tokenizer
    return kvcomp.KVPressPipeline(model=model, tokenizer=tokenizer, device="cpu", **arguments)


def random_ids(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(len(SPECIAL), VOCABULARY, shape, generator=generator)
