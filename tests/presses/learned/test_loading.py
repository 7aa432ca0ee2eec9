"""Published ids and layouts, with the downloads mocked; and weights that do not fit."""

import copy
import fractions
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DynamicCache

import kvcomp
import presses
from tests.presses.learned import published
from tests.support.tiny import tiny_model, tiny_pipeline

TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps."
LLAMA, QWEN = "meta-llama/Meta-Llama-3.1-8B-Instruct", "Qwen/Qwen3-8B"
GITHUB = "https://raw.githubusercontent.com"
DUO = f"{GITHUB}/mit-han-lab/duo-attention/refs/heads/main/attn_patterns"
CASES = [
    ("qfilter", presses.QFilterPress(0.5), LLAMA, "nthngdy/Llama-3.1-8B-Instruct_qfilt"),
    ("qfilter", presses.QFilterPress(0.5), "meta-llama/Meta-Llama-3.1-405B",
     "nthngdy/Meta-Llama-3.1-405B_qfilt"),
    ("expected_attention_stats", presses.ExpectedAttentionStatsPress(0.5), QWEN,
     "alessiodevoto/exp_att_stats_Qwen_Qwen3-8B_kmfoda_booksum_100_1000_4"),
    ("kvzap", presses.KVzapPress(0.5), QWEN, "nvidia/KVzap-mlp-Qwen3-8B"),
    ("kvzap_linear", presses.KVzapPress(0.5, "linear"), QWEN, "nvidia/KVzap-linear-Qwen3-8B"),
    ("fast_kvzip", presses.FastKVzipPress(0.5), QWEN, "Jang-Hyun/Fast-KVzip/qwen3-8b"),
    ("restorekv", presses.RestoreKVPress(0.5), QWEN, "higokri/RestoreKV-Qwen3-8B"),
    ("restorekv", presses.RestoreKVPress(0.5, kvzip_plus_normalization=True), QWEN,
     "higokri/RestoreKV-Qwen3-8B_plus"),
    ("lukv", presses.LUKVPress(compression_ratio=0.5), "meta-llama/Llama-3.1-8B-Instruct",
     f"{GITHUB}/baidu-baige/LU-KV/main/evaluation/curve_data/llama-3.1-8b"),
    ("duo_attention", presses.DuoAttentionPress(0.5), "meta-llama/Llama-3.1-8B-Instruct",
     f"{DUO}/Meta-Llama-3.1-8B-Instruct/lr=0.02-reg=0.05-ctx=1000_128000-multi_passkey10"),
    ("duo_attention", presses.DuoAttentionPress(0.5),
     "gradientai/Llama-3-8B-Instruct-Gradient-1048k",
     f"{DUO}/Llama-3-8B-Instruct-Gradient-1048k/lr=0.02-reg=0.05-ctx=1000_32000-multi_passkey10"),
]  # fmt: skip
EACH = {case[0]: case[1] for case in CASES}
FILE_NAMES = {"ea_0.02_sink4_win1_llama_avg_ratio.npy": "table.npy"}


def local(press, path):
    twin = copy.copy(press)
    twin.weights = path
    return twin


def kept(pipe, press):
    cache = DynamicCache()
    pipe(TEXT, press=press, cache=cache, max_new_tokens=0)
    return [kvcomp.kept_positions(cache, index) for index in range(3)]


@pytest.mark.parametrize(("layout", "press", "name", "place"), CASES)
def test_published_weights_load_by_id(pipe, files, monkeypatch, layout, press, name, place):
    folder, asked = files[layout] if files[layout].is_dir() else files[layout].parent, []

    def find(address):
        asked.append(address)
        where, _, file = address.rpartition("/")
        assert where == place
        return folder / FILE_NAMES.get(file, file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda a, b, **_: find(f"{a}/{b}"))
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda url, to, **_: shutil.copy(find(url), to)
    )
    pipe.model.name_or_path = name
    assert kept(pipe, press) == kept(pipe, local(press, files[layout])) != kept(pipe, None)
    assert asked and len(asked) == len(set(asked)), "each file is fetched once"
    assert press.weights is None


@pytest.mark.parametrize("name", ["", "someone/Unknown-1B"])
@pytest.mark.parametrize("layout", EACH)
def test_without_published_weights_the_way_out_is_named(pipe, layout, name):
    pipe.model.name_or_path = name
    with pytest.raises(FileNotFoundError, match=r"no published weights.*as `weights`"):
        pipe(TEXT, press=EACH[layout])


@pytest.mark.parametrize("layout", EACH)
def test_weights_for_another_model_are_refused(files, layout):
    pipe = tiny_pipeline(tiny_model(num_hidden_layers=2))
    with pytest.raises(ValueError, match="for another model"):
        pipe(TEXT, press=local(EACH[layout], files[layout]))


@pytest.mark.parametrize("layout", EACH)
def test_a_bad_file_is_refused_when_the_press_is_built(tmp_path, layout):
    kind = type(EACH[layout])
    with pytest.raises(FileNotFoundError, match="weights at"):
        kind(weights=tmp_path / "absent")
    (tmp_path / "notes.txt").write_text("These are not weights.")
    save_file({"other": torch.ones(2)}, tmp_path / "other.safetensors")
    for path in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(ValueError, match=f"{path.name} cannot be read as"):
            kind(weights=path)


def test_a_changed_file_is_read_again(pipe, tmp_path):
    press = presses.QFilterPress(0.5, weights=published.qfilter(tmp_path / "a"))
    before, other = kept(pipe, press), published.qfilter(tmp_path / "b")
    (other / "model.safetensors").replace(tmp_path / "a" / "model.safetensors")
    assert kept(pipe, press) != before


def test_pickles_build_nothing_but_numbers(tmp_path):
    torch.save({"module": [], "extra": fractions.Fraction(1, 2)}, tmp_path / "gates.pt")
    with pytest.raises(ValueError, match="more than tensors and numbers"):
        presses.FastKVzipPress(weights=tmp_path / "gates.pt")
    np.save(tmp_path / "table.npy", np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        presses.LUKVPress(weights=tmp_path / "table.npy")


def test_unsound_values_are_refused(tmp_path, files):
    (tmp_path / "heads.tsv").write_text("0.1\tnan\n")
    with pytest.raises(ValueError, match="NaN or infinite values in head_scores"):
        presses.DuoAttentionPress(weights=tmp_path / "heads.tsv")
    np.save(tmp_path / "percent.npy", np.full((99, 3, 2), 50))
    with pytest.raises(ValueError, match="shares are from 0 to 1"):
        presses.LUKVPress(weights=tmp_path / "percent.npy")
    with pytest.raises(ValueError, match="need model_type='linear'"):
        presses.KVzapPress(weights=files["kvzap_linear"])
    with pytest.raises(ValueError, match=r"plain LoRA.*use_dora"):
        presses.RestoreKVPress(weights=published.restorekv(tmp_path / "dora", use_dora=True))


def test_a_users_head_scores_are_not_clipped(pipe, tmp_path):
    (tmp_path / "heads.tsv").write_text("9\t2\n8\t7\n6\t5\n")
    window = {"sink_size": 1, "recent_size": 1}
    press = presses.DuoAttentionPress(0.17, **window, weights=tmp_path / "heads.tsv")
    assert [len(head) == 2 for [layer] in kept(pipe, press) for head in layer] == [0, 1, 0, 0, 0, 0]


def test_on_the_fly_scoring_reads_booksum(model_folder, tmp_path, monkeypatch):
    pipe = tiny_pipeline(AutoModelForCausalLM.from_pretrained(model_folder))
    window = {"sink_size": 1, "recent_size": 1}
    with pytest.raises(FileNotFoundError, match="Pass `texts`"):
        kept(pipe, presses.DuoAttentionPress(0.5, True, **window))
    (tmp_path / "train.csv").write_text('bid,chapter\n1,"One,\ntext."\n2,Another.\n')
    files = {("kmfoda/booksum", "train.csv", "dataset"): tmp_path / "train.csv"}
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *at, repo_type: files[(*at, repo_type)]
    )
    given = presses.DuoAttentionPress(0.5, True, **window, texts=["One,\ntext.", "Another."])
    assert kept(pipe, presses.DuoAttentionPress(0.5, True, **window)) == kept(pipe, given)
