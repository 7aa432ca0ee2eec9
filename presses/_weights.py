"""Finding, fetching, reading and checking the learned parts of a press.

A press stores only a path. The tensors live in a cache here, which notices a changed file.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvcomp import LayerView, UnsupportedError, read_tensors, write_tensors
from presses._maths import beside

_FORMAT, _VERSION = "kvcomp press weights", 1
WeightsPath = str | os.PathLike[str] | None
Sizes = Mapping[str, tuple[int, ...]]
_SNAPSHOT = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+$")  # in the hub's cache


@dataclass(frozen=True)
class Shape:
    """A model's sizes, and the kind of each of its layers."""

    kinds: tuple[str, ...]
    kv_heads: int
    group: int
    head_dim: int
    width: int

    @classmethod
    def of(cls, model: Any) -> "Shape":
        config = model.config.get_text_config(decoder=True)
        _check_one_shape(type(model).__name__, config)
        heads, width = config.num_attention_heads, config.hidden_size
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
        kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
        head_dim = getattr(config, "head_dim", None) or width // heads
        return cls(tuple(kinds), kv_heads, heads // kv_heads, head_dim, width)

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def attending(self) -> list[int]:
        """The layers that cache keys. The others have rows of zeros in every table."""
        kinds = ("full_attention", "sliding_attention", "chunked_attention")
        return [index for index, kind in enumerate(self.kinds) if kind in kinds]


def _check_one_shape(name: str, config: Any) -> None:
    features = {
        "latent attention": getattr(config, "kv_lora_rank", None),
        "layers with shared KV": getattr(config, "num_kv_shared_layers", None),
        "layers of different shapes": config.is_heterogeneous,
    }
    if found := [feature for feature, present in features.items() if present]:
        raise UnsupportedError(
            "A press with fitted weights needs keys and values of one shape in every attention "
            f"layer, and {name} has {found[0]}. Use a press that needs no weights."
        )


@dataclass(frozen=True, eq=False)
class Weights:
    tensors: dict[str, Tensor]
    settings: dict[str, Any] = field(default_factory=dict)  # that they were fitted under
    _rows: dict[Any, dict[str, Tensor]] = field(default_factory=dict)
    _tables: dict[Any, Tensor] = field(default_factory=dict)

    @torch.inference_mode(False)  # a later call may need gradients through them
    def at(self, layer: LayerView) -> dict[str, Tensor]:
        """This layer's row of each tensor, in float32 on its device."""
        key = index, device = layer.index, layer.keys.device
        if key not in self._rows:
            self._rows[key] = {k: x[index].to(device).float() for k, x in self.tensors.items()}
        return self._rows[key]

    @torch.inference_mode(False)
    def by_head(self, name: str, layer: LayerView) -> Tensor:
        """`[H, G, ...]` for a view's heads, in float32, from a tensor with a line for each query
        head of each layer. G is 1 if it has a line for each KV head.
        """
        key = name, layer.keys.device
        if key not in self._tables:
            table = self.tensors[name].to(layer.keys.device).float()
            self._tables[key] = table.unflatten(1, (Shape.of(layer.model).kv_heads, -1))
        indices = beside(layer, torch.tensor(layer.indices, device="cpu"))
        return self._tables[key][indices, layer.heads].flatten(0, 1)


@dataclass(frozen=True)
class Method:
    """Where one method's weights come from."""

    name: str
    download: Callable[[Any, Any], Path]  # from the press and the model
    read_published: Callable[[Path], Weights]  # a file or folder in the authors' layout
    sizes: Callable[[Shape, Mapping[str, Tensor]], Sizes]  # what the model calls for
    calibrates: bool = True

    def checked_path(self, path: WeightsPath) -> str | None:
        """The path as text, once its file has proved readable. No model is needed."""
        if path is None:
            return None
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"weights must be a path or None; got {path!r}.")
        path = os.path.abspath(os.path.expanduser(path))
        self.read(Path(path))
        return path

    def read(self, path: Path) -> Weights:
        if not path.exists():
            raise FileNotFoundError(f"There are no {self.name} weights at {path}.")
        stats = [x.stat() for x in (sorted(path.iterdir()) if path.is_dir() else [path])]
        return _read(self, path, tuple((x.st_ino, x.st_mtime_ns, x.st_size) for x in stats))

    def load(self, press: Any, model: Any) -> Weights:
        """The press's own weights, or else those published for the model."""
        if press.weights is not None:
            return self.read(Path(press.weights))
        try:
            path = self.download(press, model)
        except (OSError, ValueError) as error:
            way = f"Fit some with `kvcomp-calibrate {self.name}`, and pass" * self.calibrates
            raise FileNotFoundError(
                f"{type(press).__name__} found no published weights for "
                f"{model.name_or_path or 'this model'}. {way or 'Pass'} their path as `weights`. "
                f"The cause: {error}"
            ) from error
        return self.read(path)

    def check(self, press: Any, model: Any) -> Weights:
        shape, weights = Shape.of(model), self.load(press, model)
        source = press.weights or "the published weights"
        with _blaming(source, self.name):
            wanted = {
                name: (list(weights.tensors[name].shape), list(size))
                for name, size in self.sizes(shape, weights.tensors).items()
            }
        for name, (found, size) in wanted.items():
            if found != size:
                raise ValueError(
                    f"{type(press).__name__} has weights for another model: in {source}, "
                    f"{name} has shape {found}, and this model needs {size}."
                )
        return weights

    def save(self, path: Path, weights: Weights, origin: dict[str, Any]) -> None:
        _check_finite(weights, "The calibration")
        header = {"method": self.name, "settings": weights.settings, **origin}
        write_tensors(path, _FORMAT, _VERSION, weights.tensors, header)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _read(method: Method, path: Path, stamp: Any) -> Weights:
    if _is_calibrated(path):
        tensors, header = read_tensors(path, _FORMAT, _VERSION)
        if header["method"] != method.name:
            raise ValueError(f"{path} holds weights for {header['method']}, not {method.name}.")
        weights = Weights(tensors, header["settings"])
    else:
        with _blaming(path, method.name):
            weights = method.read_published(path)
    _check_finite(weights, path)
    return weights


def _is_calibrated(path: Path) -> bool:
    try:
        with safe_open(path, framework="pt") as file:
            return (file.metadata() or {}).get("format") == _FORMAT
    except (SafetensorError, OSError):
        return False


@contextmanager
def _blaming(source: Any, method: str) -> Iterator[None]:
    """Each reader fails in its own way on a file of another kind, so name the file."""
    try:
        yield
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{source} cannot be read as {method} weights: {cause}") from error


def _check_finite(weights: Weights, source: Any) -> None:
    for name, tensor in weights.tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{source} has NaN or infinite values in {name}.")


def read_safetensors(path: Path, name: str = "model.safetensors") -> dict[str, Tensor]:
    """The file itself, or the one of that name in a folder."""
    with safe_open(path / name if path.is_dir() else path, framework="pt") as file:
        return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def model_id(model: Any) -> str:
    if not model.name_or_path:
        raise FileNotFoundError("the model has no name to look them up by.")
    name = str(model.name_or_path).rstrip("/")
    snapshot = _SNAPSHOT.search(Path(name).as_posix())
    return snapshot[1].replace("--", "/") if snapshot else name


def model_name(model: Any) -> str:
    return model_id(model).rpartition("/")[2]


@cache
def from_hub(repo: str, file: str, repo_type: str = "model") -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, file, repo_type=repo_type))


def from_url(url: str) -> Path:
    """Downloaded once, into the Hugging Face cache."""
    folder = huggingface_hub.cached_assets_path("kvcomp", "weights")
    path = folder / urlsplit(url).path.lstrip("/")
    if not path.is_file():
        if huggingface_hub.is_offline_mode():
            raise FileNotFoundError(f"HF_HUB_OFFLINE is set, and {url} is not in the cache.")
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), progress=False)  # renames when complete
    return path
