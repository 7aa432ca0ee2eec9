import huggingface_hub
import pytest
import torch

from presses import _weights
from tests.presses.learned import published

_LAYOUTS = (
    "qfilter expected_attention_stats kvzap kvzap_linear fast_kvzip lukv duo_attention restorekv "
    "tri_attention"
)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """By method, weights in its published layout."""
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    return {name: getattr(published, name)(folder / name) for name in _LAYOUTS.split()}


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise ConnectionError("tests download nothing")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse)
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: tmp_path / "assets")
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    yield
    _weights.from_hub.cache_clear()
