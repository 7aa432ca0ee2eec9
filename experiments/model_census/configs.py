"""Rules that make a family's default config tiny, and keep what is special about it.

They go by the names of a config's fields, never by the family.
"""

import copy
import dataclasses
from itertools import cycle, islice
from typing import Any

from transformers import PreTrainedConfig

VOCABULARY = 128  # a token's id is its ASCII code
PAD, START, END = 0, 1, 2
LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 4, 64, 4, 2, 16
WINDOW = 12  # shorter than every context


def _named(*groups: tuple[Any, str]) -> dict[str, Any]:
    return {name: value for value, names in groups for name in names.split()}


# Set wherever a config has the field, also where its default leaves the feature off.
_ALWAYS = _named(
    (WINDOW, "sliding_window sliding_window_size"),
    (True, "use_sliding_window is_decoder use_cache enable_moe_block"),
    (False, "is_encoder_decoder axial_pos_embds"),
    (KV_HEADS, "num_key_value_heads"),
    (4, "num_experts num_local_experts n_routed_experts"),
    (1, "n_group topk_group"),
    ([1, 3], "attn_layer_indices"),
    (PAD, "pad_token_id"),
    (START, "bos_token_id decoder_start_token_id"),
    (END, "eos_token_id"),
)

# Set where the default is None, as some families cannot be built without them.
_IF_UNSET = _named(
    (HEAD_SIZE, "head_dim indexer_head_dim"),
    (WIDTH, "moe_intermediate_size"),
    (2, "num_experts_per_tok top_k_experts indexer_n_heads indexer_compress_ratio"),
    (1, "n_shared_experts indexer_kv_heads"),
    (WINDOW, "indexer_budget"),
    (4.0, "clip_qkv"),
)

# The most that a number may be. Where the default is None, the config works it out from these.
_AT_MOST = _named(
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size"),
    (WIDTH, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size"),
    (WIDTH, "word_embed_proj_dim input_embedding_size output_embedding_size out_hidden_size"),
    (WIDTH, "dim_model_base lru_width mamba_d_ssm vision_output_dim"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads"),
    (HEADS, "num_decoder_attention_heads num_encoder_attention_heads"),
    (KV_HEADS, "swa_num_key_value_heads index_num_heads"),
    (HEAD_SIZE, "head_dim swa_head_dim kv_channels d_head dim_head query_pre_attn_scalar"),
    (8, "rotary_dim hidden_size_per_layer_input"),
    (2, "encoder_layers num_encoder_layers num_decoder_layers depth num_blocks"),
    (2, "num_layers_per_stack num_global_layers"),
    (1, "n_input_layers n_output_layers"),  # around layers that run in a loop
    # Latent attention. Keys and values differ in width, as in the published models.
    (24, "kv_lora_rank q_lora_rank"),
    (16, "qk_nope_head_dim"),
    (8, "qk_rope_head_dim"),
    (12, "v_head_dim"),
    # Whatever starts to matter at some length must do so within a context.
    (WINDOW, "window_size attention_window_size keep_window_size index_topk indexer_budget"),
    (2 * WINDOW, "local_attention"),
    (16, "attention_chunk_size floor_scale log_scaling_n_floor chunk_size mamba_chunk_size"),
    # Recurrent layers.
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (8, "mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (8, "mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim"),
    (1, "n_groups mamba_n_groups"),
    # Experts, and the periods of the kinds of layer.
    (4, "moe_num_experts zero_expert_num"),
    (2, "moe_k moe_topk moe_top_k num_experts_per_tok num_experts_per_token"),
    (1, "num_expert_group first_k_dense_replace num_dense_layers attn_layer_offset"),
    (2, "attn_layer_period max_window_layers no_rope_layer_interval sliding_window_pattern"),
    (2, "global_attn_every_n_layers global_attention_every_n_layers layer_group_size"),
)
_FEED_FORWARD = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "mlp_dim", "dff", "dim_ff")
_LAYER_KINDS = ("layer_types", "layers_block_type")
_RECURRENT_KINDS = {"mamba_d_state": "linear_attention", "conv_L_cache": "conv"}  # by a field
_LATENT_SIZES = {"head_dim": 8, "qk_head_dim": 16 + 8}  # the part that RoPE turns, and the whole
_SHARED_KV = {"num_hidden_layers": 6, "num_kv_shared_layers": 3}  # one layer has two readers


def tiny_config(default: PreTrainedConfig) -> PreTrainedConfig:
    """A config of the same class, and the same kinds of layer, for a model that is tiny."""
    fields = {field.name: field.default for field in dataclasses.fields(default)}
    values = default.to_dict()
    settings = {name: _tiny_value(name, value) for name, value in fields.items()}
    settings = {name: value for name, value in settings.items() if value is not fields[name]}
    if "num_kv_shared_layers" in fields:
        settings |= _SHARED_KV
    if "kv_lora_rank" in fields:
        settings["num_key_value_heads"] = HEADS  # the latents expand to a key for every head
        settings |= {name: size for name, size in _LATENT_SIZES.items() if name in fields}
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), PreTrainedConfig):
            settings[name] = tiny_config(part)
    settings |= _by_layer(default, fields, settings.get("num_hidden_layers", LAYERS))
    if values.get("rope_parameters"):
        settings["rope_parameters"] = _tiny_rope(copy.deepcopy(values["rope_parameters"]))
    elif values.get("rope_parameters") == {}:  # they are left to each kind of layer
        rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [3, 3, 2]}
        settings["rope_parameters"] = dict.fromkeys(values["layer_types"], rope)
    if "kv_n_heads" in fields:  # the model reads a value that its config does not declare
        settings["rope_theta"] = 10_000.0
    if any("head_dim" in own for own in (values.get("per_layer_config") or {}).values()):
        settings["global_head_dim"] = 2 * HEAD_SIZE
    return type(default)(**settings)


def _tiny_value(name: str, default: Any) -> Any:
    if name in _ALWAYS:
        return _ALWAYS[name]
    if default is None:
        return _IF_UNSET.get(name)
    if not isinstance(default, int) or not default:
        return default
    if any(part in name for part in _FEED_FORWARD):
        return WIDTH
    if name.endswith(("_token_id", "_token_index")) and default >= VOCABULARY:
        return END + 1  # no text holds it
    return min(default, _AT_MOST.get(name, default))


def _by_layer(default: PreTrainedConfig, fields: dict[str, Any], depth: int) -> dict[str, Any]:
    """Lists in which the kinds of layer take turns, as a few first layers might all be alike."""
    lists = {}
    for name in fields.keys() & _LAYER_KINDS:
        kinds = list(dict.fromkeys(getattr(default, name) or ()))
        for field, recurrent in _RECURRENT_KINDS.items():
            if field in fields and len(kinds) < 2:  # a hybrid whose default has one kind only
                kinds = [recurrent, "full_attention"]
        if len(kinds) > 1:
            lists[name] = list(islice(cycle(kinds), depth))
    return lists


def _tiny_rope(rope: dict[str, Any]) -> dict[str, Any]:
    for own in rope.values():
        if isinstance(own, dict):  # a kind of layer has its own parameters
            _tiny_rope(own)
    if "llama_4_scaling_beta" in rope:  # queries are scaled up from this position on
        rope["original_max_position_embeddings"] = 16
    return rope
