"""RestoreKV (arXiv 2608.01247)."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvcomp import ContextView, LayerView, UnsupportedError
from presses._across_layers import has_work, keep_best, total_quota
from presses._weights import (
    Method,
    Shape,
    Weights,
    WeightsPath,
    from_hub,
    model_name,
    read_json,
    read_safetensors,
)
from presses.kvzip import KVzipPress

_EMBEDDINGS = "restore_embeddings"
_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


@dataclass
class RestoreKVPress(KVzipPress):
    """Evict as KVzip does, and add a few learned entries that have read the whole cache.

    Those entries count inside the budget. Where they would fill it, this is plain KVzip. It needs
    `weights`, and a model without sliding windows or recurrent layers. The other arguments are
    those of [`KVzipPress`][presses.KVzipPress].
    """

    weights: WeightsPath = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weights = RESTOREKV.checked_path(self.weights)

    def prepare(self, model: Any) -> None:
        if others := set(Shape.of(model).kinds) - {"full_attention"}:
            raise UnsupportedError(
                "RestoreKVPress needs full attention in every layer, with no sliding window, and "
                f"this model has {', '.join(sorted(others))}. Use KVzipPress."
            )
        _adapted_modules(model, RESTOREKV.check(self, model).tensors)

    def finish(self, context: ContextView) -> None:
        if not has_work(self, context):
            return
        tensors = RESTOREKV.load(self, context.model).tensors
        count, layers = len(tensors[_EMBEDDINGS]), list(context.layers.values())
        if total_quota(self, layers) <= count * sum(len(layer.keys) for layer in layers):
            super().finish(context)
            return
        with torch.no_grad():
            scores = self.scores(context)
        entries = {}

        def observe(layer: LayerView) -> None:
            entries[layer.index] = layer.keys[:, -count:].clone(), layer.values[:, -count:].clone()

        with _adapter_on(context.model, tensors):
            context.replay(tensors[_EMBEDDINGS], observe)
        keep_best(self, context, scores, self.priorities(context), self.layerwise, reserved=count)
        for index, layer in context.layers.items():
            context.layers[index] = layer.extend(*entries[index])
        context.continue_at(layers[0].next_position_id + count)


@contextmanager
def _adapter_on(model: Any, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    def add(name: str, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        down, up = (
            tensors[name + part].to(output.device, non_blocking=output.is_cuda)
            for part in (_DOWN, _UP)
        )
        return output + F.linear(F.linear(args[0].float(), down), up).to(output.dtype)

    with ExitStack() as undo:
        for name, module in _adapted_modules(model, tensors).items():
            undo.enter_context(module.register_forward_hook(partial(add, name)))
        yield


def _adapted_modules(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    modules = dict(model.named_modules())
    names = [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]
    for name in names:
        sizes = [tensors[name + _DOWN].shape[1], len(tensors[name + _UP])]
        if [getattr(modules.get(name), x, None) for x in ("in_features", "out_features")] != sizes:
            raise ValueError(
                f"RestoreKVPress has an adapter for another model: this one has no linear map "
                f"{name} from {sizes[0]} to {sizes[1]} features."
            )
    return {name: modules[name] for name in names}


def _download(press: RestoreKVPress, model: Any) -> Path:
    repo = f"higokri/RestoreKV-{model_name(model)}" + "_plus" * press.kvzip_plus_normalization
    for file in (_CONFIG, _ADAPTER):
        from_hub(repo, file)
    return from_hub(repo, f"{_EMBEDDINGS}.safetensors").parent


def _read_published(folder: Path) -> Weights:
    """A PEFT adapter, with its scale folded into the second factor, and the embeddings."""
    if not folder.is_dir():
        raise ValueError(f"give the folder that holds {_CONFIG}.")
    config, adapter = read_json(folder / _CONFIG), read_safetensors(folder, _ADAPTER)
    options = ("use_dora", "alpha_pattern", "alora_invocation_tokens", "layer_replication")
    extras = [x for x in options if config.get(x)]
    extras += [name for name in adapter if not name.endswith((_DOWN, _UP))]
    if extras:
        raise ValueError(f"only plain LoRA is applied, and the adapter has {extras[0]}.")
    tensors = {_EMBEDDINGS: read_safetensors(folder, f"{_EMBEDDINGS}.safetensors")[_EMBEDDINGS]}
    for stored in {name.removesuffix(_DOWN).removesuffix(_UP) for name in adapter}:
        down, up = adapter[stored + _DOWN].float(), adapter[stored + _UP].float()
        scale = config["lora_alpha"] / len(down) ** (0.5 if config.get("use_rslora") else 1)
        name = stored.removeprefix("base_model.model.")
        tensors |= {name + _DOWN: down, name + _UP: scale * up}
    return Weights(tensors)


RESTOREKV = Method(
    "restorekv",
    _download,
    _read_published,
    lambda shape, tensors: {_EMBEDDINGS: (max(1, len(tensors[_EMBEDDINGS])), shape.width)},
    calibrates=False,
)
