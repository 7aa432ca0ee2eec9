"""What a model's configuration says about its positions and its kinds of layer."""

from typing import Any

from kvcomp.errors import UnsupportedError

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba"}
_STATELESS_LAYERS = {"mlp", "moe"}

_REFUSED_FEATURES = {
    "is_encoder_decoder": "an encoder and cross-attention",
    "add_cross_attention": "cross-attention",
    "cross_attention_layers": "cross-attention",
    "use_bidirectional_attention": "bidirectional attention",
}


def check_supported(name: str, config: Any) -> None:
    """Refuse, by name, the architectures that eviction by head would get wrong."""
    features = [
        feature
        for key, feature in _REFUSED_FEATURES.items()
        if getattr(config, key, None) not in (None, False, [], "vision")
    ]
    if not getattr(config, "is_causal", True):
        features.append("bidirectional attention")
    if getattr(config, "n_recurrent_loops", 1) > 1:
        features.append("layers that run in a loop, with a cache for each turn")
    unknown = layer_types(config) - ATTENTION_LAYERS - _RECURRENT_LAYERS - _STATELESS_LAYERS
    features += [f"layers of type {kind!r}" for kind in sorted(unknown)]
    if features:
        raise UnsupportedError(
            f"{name} has {features[0]}. kvcomp compresses causal decoders whose layers "
            "attend to all earlier tokens, to a window or to a chunk."
        )


def has_recurrent_layers(config: Any) -> bool:
    return bool(layer_types(config) & _RECURRENT_LAYERS)


def kv_shape(config: Any, layer: int) -> tuple[int, int]:
    """The number of KV heads in a layer, and their size."""
    if config.is_heterogeneous:
        config = config.per_layer_config[layer]
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return getattr(config, "num_key_value_heads", None) or heads, size


def layer_type(config: Any, layer: int) -> str | None:
    types = getattr(config, "layer_types", None)
    return types[layer] if types else None


def chunk_size(config: Any, layer: int) -> int | None:
    """If the layer cuts the text into chunks, and a token sees only its own chunk."""
    return config.attention_chunk_size if layer_type(config, layer) == "chunked_attention" else None


def window(config: Any) -> int | None:
    """The most tokens that a query sees in a layer that slides or attends in chunks."""
    if "chunked_attention" in layer_types(config):
        return config.attention_chunk_size
    return getattr(config, "sliding_window", None)


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The model's RoPE parameters: one set, one per layer type, or none."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [rope[key] for key in sorted(rope) if isinstance(rope[key], dict)]
    return by_layer_type or ([rope] if rope else [])


def position_limit(config: Any) -> int | None:
    """The longest sequence that the model is built for, if it states one."""
    limits = [getattr(config, "max_position_embeddings", None) or 0]
    for rope in rope_settings(config):
        # Turning YaRN on extends the range without touching max_position_embeddings.
        if rope.get("rope_type") == "yarn":
            original = rope.get("original_max_position_embeddings") or 0
            limits.append(int(original * (rope.get("factor") or 1)))
    return max(limits) or None


def rope_switch(config: Any) -> tuple[str, int] | None:
    """The kind of RoPE whose frequencies depend on the length, and where they first change."""
    for rope in rope_settings(config):
        if rope.get("rope_type") == "longrope":
            return "longrope", rope["original_max_position_embeddings"]
        if rope.get("rope_type") == "dynamic":
            return "dynamic", config.max_position_embeddings
    return None


def visual_token_ids(config: Any) -> list[int]:
    """The ids that stand in for image and video features."""
    ids = [getattr(config, name, None) for name in ("image_token_id", "video_token_id")]
    return [token for token in ids if isinstance(token, int)]


def layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())
