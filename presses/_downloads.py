"""Finding and fetching published weights."""

import re
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub
import torch

_SNAPSHOT = re.compile(r"(?:^|/)models--([^/]+)/snapshots/[^/]+$")  # in the hub's cache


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
