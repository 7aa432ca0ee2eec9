import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kvcomp import CompressedContext, tensor_files
from presses import KnormPress, PerLayerCompressionPress
from tests.support.runs import headwise, reachable_storages
from tests.support.tiny import tiny_model, tiny_pipeline

CONTEXT = "The quick brown fox jumps over the lazy dog. "


@pytest.fixture
def saved(pipe, tmp_path):
    pipe.compress(CONTEXT, press=headwise()).save(tmp_path / "context.safetensors")
    return tmp_path / "context.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "press", [None, headwise(), PerLayerCompressionPress(KnormPress(), [1, 0, 0.5])]
)
def test_a_loaded_context_is_the_saved_one(tmp_path, dtype, press):
    pipe, other = (tiny_pipeline(tiny_model().to(dtype)) for _ in range(2))
    with pytest.warns(UserWarning, match="cut off"):
        context = pipe.compress(CONTEXT, press=press, max_context_length=40)
    context.save(tmp_path / "new folder" / "context")
    loaded = CompressedContext.load(str(tmp_path / "new folder" / "context"))
    assert other(loaded, question="?") == pipe(context, question="?")
    assert (repr(loaded), loaded.cache_bytes) == (repr(context), context.cache_bytes)
    assert loaded.truncated_tokens == 11


def test_a_context_from_a_batch_holds_only_its_own_bytes(pipe):
    short, _ = pipe.compress([CONTEXT, CONTEXT * 9], press=headwise(), batch_size=2)
    alone = pipe.compress(CONTEXT, press=headwise())
    assert sum(reachable_storages(short).values()) == sum(reachable_storages(alone).values())
    assert alone.cache_bytes == 3 * (40 * (2 * 16 * 4 + 2) + 3 * 4)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: tiny_model(seed=1), "other weights"),
        (lambda: tiny_model("qwen2"), "architecture llama, not qwen2"),
        (lambda: tiny_model().half(), "dtype torch.float32, not torch.float16"),
        (lambda: tiny_model(rope_parameters={"rope_type": "default", "rope_theta": 5e5}), "rope"),
    ],
)
def test_another_model_refuses_it(saved, make, message):
    with pytest.raises(ValueError, match=f"another model.*{message}"):
        tiny_pipeline(make())(CompressedContext.load(saved))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: pickle.dumps({"a": 1}), "not a kvcomp context"),
        (lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:], "damaged"),
    ],
)
def test_a_cut_damaged_or_foreign_file_is_refused(saved, spoil, message):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        CompressedContext.load(saved)


def test_other_safetensors_and_newer_versions_are_refused(saved, tmp_path):
    with safe_open(saved, "pt") as file:
        save_file(load_file(saved), tmp_path / "newer", {**file.metadata(), "version": "99"})
    save_file({"a": torch.ones(1)}, tmp_path / "weights")
    for name, message in [
        ("newer", "version 99"),
        ("weights", "not a kvcomp"),
        ("none", "no file"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            CompressedContext.load(tmp_path / name)


def test_a_saved_file_is_as_readable_as_any_other(saved):
    saved.with_name("other").touch()
    assert saved.stat().st_mode == saved.with_name("other").stat().st_mode


def test_a_failed_save_leaves_the_old_file(pipe, saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left")

    before = saved.read_bytes()
    monkeypatch.setattr(tensor_files, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        pipe.compress("other").save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
