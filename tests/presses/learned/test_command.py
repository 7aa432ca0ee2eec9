"""`kvcomp-calibrate`, the files that it reads, and bad input to it and to `presses.calibrate`."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kvcomp
import presses
from presses.calibration.cli import files_in, main, read_items

TEXT = "Grüße aus Köln,\nwhere the quick brown fox jumps over the lazy dog."


@pytest.fixture
def run(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    return lambda line: main(["--model", str(model_folder), "--out", "w.st", *line.split()])


def test_the_command_equals_the_call(run, pipe, tmp_path, capsys):
    assert run("kvzap --data a.txt --set model_type=linear --length 30 --device cpu") == 0
    assert capsys.readouterr().out == f"{tmp_path / 'w.st'}\n"
    press = presses.calibrate(presses.KVzapPress(0.5, "linear"), pipe, TEXT, "own.st", length=30)
    tensors, header = kvcomp.read_tensors(tmp_path / "w.st", "kvcomp press weights", 1)
    torch.testing.assert_close(tensors, load_file(press.weights))
    assert (header["method"], header["samples"], header["tokens"]) == ("kvzap", 2, 60)
    with pytest.raises(ValueError, match="holds weights for kvzap, not qfilter"):
        presses.QFilterPress(weights="w.st")


def test_settings_travel_with_the_weights(run, pipe):
    assert run("lukv --data a.txt --set press=KnormPress --set sink=2") == 0
    press = presses.LUKVPress(presses.KnormPress(), 0.5, sink=2, weights="w.st")
    assert pipe.compress(TEXT, press=press).kept_fraction == pytest.approx(0.5, abs=0.01)
    assert run("duo_attention --data a.txt --set sink_size=2 --set recent_size=3 --overwrite") == 0
    context = pipe.compress(TEXT, press=presses.DuoAttentionPress(1, weights="w.st"))
    assert context.kept_fraction == pytest.approx(5 / (6 + len(TEXT.encode())))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("A.TXT", TEXT.encode("utf-16")),
        ("a.jsonl", f"\n{json.dumps({'id': 1, 'text': TEXT})}\r\n\r\n".encode()),
        ("a.json", json.dumps([TEXT], indent=2).encode()),
    ],
)
def test_texts_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_items(tmp_path / name, "text", None) == [TEXT]


def test_embeddings_in_each_format(tmp_path):
    batch = torch.randn(2, 20, 64)
    np.save(tmp_path / "a.npy", batch.double().numpy())
    np.savez(tmp_path / "b.npz", *batch.numpy())
    save_file({"one": batch[0].clone(), "two": batch[1].clone()}, tmp_path / "c.safetensors")
    torch.save(list(batch), tmp_path / "d.pt")
    (tmp_path / "._a.npy").write_text("left by macOS")
    items = [x for file in files_in(tmp_path) for x in read_items(file, "text", None)]
    assert torch.equal(torch.stack(items), batch.repeat(4, 1, 1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("qfilter --data absent.txt", "There is nothing at"),
        ("qfilter --data empty.txt", "empty.txt is empty"),
        ("qfilter --data short.txt", "at least 16 tokens, and the longest has 3"),
        ("qfilter --data old.txt", "line 1: the byte 0xFC is not utf-8"),
        ("qfilter --data a.csv", "of no known kind"),
        ("qfilter --data rows.jsonl", "line 2 has no field 'text', only ['body']"),
        ("qfilter --data cut.jsonl", "line 1, column 10: not valid JSON"),
        ("qfilter --data ids.npy", "floating-point embeddings [tokens, width]; got int64"),
        ("qfilter --data nan.npy", "nan.npy has a NaN or infinite value in row 0"),
        ("qfilter --data narrow.npy", "is 8 wide; the model takes 64"),
        ("qfilter --data text.npy", "cannot be read as embeddings"),
        ("qfilter --data a.txt --samples 0", "samples must be"),
        ("qfilter --data a.txt --steps 5", "Leave out steps"),
        ("qfilter --data a.txt --set ratio=1", "--set takes NAME=VALUE"),
        ("qfilter --data a.txt --device gpu", "--device gpu cannot be used"),
        ("qfilter --data a.txt --model ./absent", "no such folder"),
        ("qfilter --data a.txt --out old.txt", "old.txt exists"),
        ("qfilter --data a.txt --out a.txt --overwrite", "also among the data"),
        ("qfilter --data a.txt --out a.txt/w.st", "cannot be written"),
        ("kvzap --data a.txt --set model_type=tree", "'linear' or 'mlp'"),
        ("lukv --data a.txt --set press=AdaKVPress", "takes a scorer's class"),
        ("duo_attention --data a.txt", "at least 400 tokens"),
        ("duo_attention --data a.txt --length 300", "length must be a whole number, at least 400"),
    ],
)
def test_bad_input_stops_before_the_model_loads(run, tmp_path, monkeypatch, capsys, line, message):
    texts = {"empty.txt": "\n", "short.txt": "Hi.", "a.csv": "text", "text.npy": "words"}
    texts |= {"rows.jsonl": '{"text": "a"}\n{"body": "b"}', "cut.jsonl": '{"text": "a'}
    for name, text in (texts | {"old.txt": TEXT}).items():
        (tmp_path / name).write_text(text, encoding="cp1252")
    np.save("ids.npy", np.ones((20, 64), np.int64))
    np.save("nan.npy", np.full((20, 64), np.nan))
    np.save("narrow.npy", np.ones((20, 8)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(transformers, "pipeline", lambda *_, **__: pytest.fail("it loaded"))
    assert run(line) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_bad_arguments_to_the_call(pipe, tmp_path):
    press, out = presses.QFilterPress(), tmp_path / "w"
    for arguments, message in [
        ((presses.KnormPress(), pipe, TEXT), "takes an instance of QFilterPress"),
        ((press, pipe.model, TEXT), "Wrap a loaded one"),
        ((press, pipe, tmp_path), "data must be texts or embeddings"),
        ((press, pipe, []), "data is empty"),
        ((press, pipe, [TEXT, None]), "Item 1 of data must be text"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            presses.calibrate(*arguments, out)
    assert not out.exists()


def test_a_failed_calibration_leaves_the_old_weights(pipe, tmp_path):
    press, out = presses.ExpectedAttentionStatsPress(), tmp_path / "w"
    presses.calibrate(press, pipe, TEXT, out)
    before = out.read_bytes()
    pipe.model.model.layers[2].self_attn.q_proj.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        presses.calibrate(press, pipe, TEXT, out, overwrite=True)
    assert out.read_bytes() == before
