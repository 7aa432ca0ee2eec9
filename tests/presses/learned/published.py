"""Random weights for the tiny model, written in each author's layout."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

import kvcomp

L, H, G, D, WIDTH = 3, 2, 2, 16, 64
RANK, ALPHA = 4, 8
ADAPTED = {"self_attn.k_proj": (64, 32), "self_attn.o_proj": (64, 64), "mlp.up_proj": (64, 64)}


def _folder(folder, tensors, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / name, {"format": "pt"})
    return folder


def qfilter(folder):
    return _folder(folder, {"q_filters": torch.randn(L, H, D)})


def expected_attention_stats(folder):
    roots = torch.randn(L, H * G, D, D) / 4
    return _folder(folder, {"query_mean": torch.randn(L, H * G, D), "query_cov": roots @ roots.mT})


def tri_attention(path):
    """In kvcomp's own layout, the only one that it reads."""
    mean = torch.randn(L, H * G, D)
    tensors = {"query_mean": mean, "query_magnitude": torch.full_like(mean, 4)}
    header = {"method": "tri_attention", "settings": {}}
    kvcomp.write_tensors(path, "kvcomp press weights", 1, tensors, header)
    return path


def kvzap(folder, maps=((".0", 24, WIDTH), (".2", H, 24))):
    tensors = {}
    for layer in range(L):
        for place, *size in maps:
            tensors[f"layers.{layer}{place}.weight"] = torch.randn(size) / 4
            tensors[f"layers.{layer}{place}.bias"] = torch.randn(size[0])
    return _folder(folder, tensors)


def kvzap_linear(folder):
    return kvzap(folder, [("", H, WIDTH)])


def fast_kvzip(folder):
    sizes = {
        "q_proj.weight": (H * G * 16, WIDTH),
        "q_proj.bias": (H * G * 16,),
        "k_proj.weight": (H * 16, WIDTH),
        "q_norm.weight": (16,),
        "k_norm.weight": (16,),
        "k_base": (H, 1, 16, 16),
        "b": (H, 1, G),
    }
    gates = [{name: torch.randn(size) for name, size in sizes.items()} for _ in range(L)]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "q2_dim16_sink16.pt"
    torch.save({"module": gates, "loss": np.ones(3, np.float32), "best": np.float64(1)}, path)
    return path


def lukv(folder):
    ratios = np.arange(1, 100)[:, None, None] / 100
    tilts = np.array([[-0.8, 0.3], [0.5, 0.1], [-0.3, 0.2]])  # they sum to 0
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "table.npy", ratios + tilts * np.minimum(ratios, 1 - ratios))
    return folder / "table.npy"


def duo_attention(folder):
    """Once clipped, three heads tie at 1 and two at 0."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "full_attention_heads.tsv").write_text("1.0\t-0.2\n0.4\t1.1\n0.0\t1.3\n")
    (folder / "config.json").write_text(json.dumps({"sink_size": 4, "recent_size": 8, "lr": 0.02}))
    return folder


def restorekv(folder, **options):
    adapter = {}
    for layer in range(L):
        for name, (inputs, outputs) in ADAPTED.items():
            stem = f"base_model.model.model.layers.{layer}.{name}"
            adapter[f"{stem}.lora_A.weight"] = torch.randn(RANK, inputs) / 8
            adapter[f"{stem}.lora_B.weight"] = torch.randn(outputs, RANK) / 8
    _folder(folder, adapter, "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, **options}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    embeddings = {"restore_embeddings": torch.randn(8, WIDTH) / 4}
    return _folder(folder, embeddings, "restore_embeddings.safetensors")
