"""Rerunning a command computes what is missing or has changed, and nothing else."""

import gzip
import json
import shutil
import sys
from datetime import datetime

import pytest
from transformers.utils import chat_template_utils

import kvcomp
from kvcomp import keys
from kvcomp.engine.engine import Engine
from kvcomp.evaluation.sweep import identity
from kvcomp.evaluation.sweep.model import Model
from tests.evaluation.command import USER, samples, saved_model
from tests.support.tiny import tiny_model, tiny_tokenizer


def test_only_what_changed_is_computed(command, compressed, monkeypatch):
    first = command("press=snapkv", "ratio=0.5", "limit=2")
    with monkeypatch.context() as patch:
        patch.setattr(Model, "_load", lambda _: pytest.fail("the model was loaded"))
        assert command("press=snapkv", "ratio=0.50", "limit=2", "shards=2").equals(first)

    def computed(*overrides):
        compressed.clear()
        command("press=snapkv", *overrides)
        return [[x and (x.compression_ratio, x.window_size) for x in ps] for _, ps in compressed]

    assert computed("ratio=0.5,0.75", "limit=2") == [[(0.75, 64)]]
    assert computed("press.window_size=64,8", "limit=2") == [[(0.5, 8)]]
    assert computed("limit=4") == [[None, (0.5, 64)]]
    assert len(command.results()) == len(command.records("row")) == 12


def test_cuda_graphs_reach_the_engine_and_change_no_rows_key(command, monkeypatch):
    asked, start = [], Engine.__init__

    def note(engine, *arguments, **options):
        start(engine, *arguments, **options)
        asked.append(engine.runtime.cuda_graphs)

    monkeypatch.setattr(Engine, "__init__", note)
    first = command("press=none", "limit=1", "cost=true", "model.cuda_graphs=false")
    assert len(asked) > 1 and not any(asked)  # the answers, and the runs that measure cost
    asked.clear()
    assert command("press=none", "limit=1")["cell_id"].equals(first["cell_id"]) and not asked
    command("press=none")
    assert asked == [True]
    assert command.run("model.cuda_graphs=sometimes") == 2
    assert "model.cuda_graphs must be true or false" in command.stderr


def test_fidelity_can_be_added_later(command):
    before, after = command("limit=2"), command("limit=2", "fidelity=true")
    assert before["kl_divergence"].isna().all()
    assert after["kl_divergence"].notna().all()
    assert after["prediction"].equals(before["prediction"])


def test_an_edited_benchmark_replaces_its_old_rows(command, compressed):
    original = command.samples
    first = command("press=knorm,keydiff")
    command.use([original[0] | {"question": "Another?"}, *original[1:3]])
    edited = command("press=knorm")
    assert len(command.records("row")) == 12 + 2
    assert edited.groupby("press")["sample_id"].agg(list).to_dict() == {
        "none": ["0-0", "0-1", "1-0"],
        "knorm": ["0-0", "0-1", "1-0"],
        "keydiff": ["0-1", "1-0"],  # it has not seen the new question
    }
    assert set(edited.query("sample_id == '0-0'")["question"]) == {"Another?"}

    command.use(original)
    compressed.clear()
    assert command("press=knorm").equals(first)
    assert not compressed


def test_a_limit_reports_the_stored_questions_that_are_still_in_the_data(command):
    def questions(names, *words):
        rows = [{"id": x[0], "context": "A notice.", "question": x, "answer": "a"} for x in names]
        (command.folder / "data.json").write_text(json.dumps(rows))
        data = "benchmark=file", "benchmark.path=data.json", "benchmark.max_new_tokens=1"
        return set(command("press=none", *data, *words)["question"].str.strip())

    assert questions("abcdef") == set("abcdef")
    assert questions("abcdefghijkl", "limit=1") >= set("abcdef")
    edited = ["a", "b", "c, edited", "d, edited"]
    assert {"a", "b"} <= questions(edited, "limit=1") <= set(edited)
    assert "no longer in the data" in command.stderr


def test_a_template_that_prints_the_date_gives_the_same_rows_on_any_day(command, monkeypatch):
    folder, tokenizer = shutil.copytree(command.model, "dated"), tiny_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%A %d %B ') * 5 }}" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)

    def rows_on(*day):
        clock = type("Clock", (), {"now": staticmethod(lambda: datetime(*day))})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        words = "model.name=dated", "benchmark=needle", "press=none", "limit=1"
        return command(*words, out=str(day[1]))[["context_id", "context_tokens", "prediction"]]

    assert rows_on(2026, 5, 1).equals(rows_on(2026, 9, 30))


def test_a_press_is_keyed_by_the_content_of_its_file(command):
    for channel in "010":
        (command.folder / "weights").write_text(channel)
        results = command("press=channel", "press.path=weights")
    assert len(command.records("row")) == 3 * 4
    predictions = results.query("press == 'channel'").groupby("press_options")["prediction"]
    assert len({tuple(group) for _, group in predictions}) == 2


def test_a_press_is_keyed_by_its_code(command):
    source = (USER / "mine.py").read_text()
    for step in ("% 2", "% 10"):
        (command.folder / "edited.py").write_text(source.replace("% 2", step))
        results = command("press=halving", "press._target_=edited.HalvingPress", "limit=1")
        del sys.modules["edited"]
    assert sorted(results["kept_fraction"].round(1)) == [0.1, 0.5, 1.0]
    assert results["press_options"].nunique() == 3


def test_a_model_is_keyed_by_its_weights(command):
    folder = shutil.copytree(command.model, command.folder / "trained")
    command(f"model.name={folder}", "press=none", "limit=1")
    tiny_model(seed=1).save_pretrained(folder)
    results = command(f"model.name={folder}", "press=none", "limit=1")
    assert results["prediction"].nunique() == results["setting"].nunique() == 2


def test_a_checkpoint_in_a_subfolder_is_part_of_the_key(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    tiny_model().config.save_pretrained(tmp_path)
    described = []
    for layers in (1, 2):
        tiny_model(num_hidden_layers=layers).save_pretrained(tmp_path / "step")
        described.append(saved_model(tmp_path, subfolder="step").describe())
    assert described[0] != described[1]


def test_unpacking_a_file_computes_nothing_again_but_editing_it_does(command, compressed):
    def run(name, context):
        data = json.dumps({"context": context, "question": "Who?", "max_new_tokens": 2}).encode()
        (command.folder / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
        results = command("press=none", "benchmark=file", f"benchmark.path=./{name}")
        return len(compressed), results["context_tokens"].tolist()

    assert run("rows.jsonl.gz", "Ann.") == run("rows.jsonl", "Ann.") == (1, [10])
    assert run("rows.jsonl", "Annabel.") == (2, [14])


def test_a_folder_says_why_cells_were_computed_again(command, monkeypatch):
    words, real = ("press=knorm", "limit=1"), identity.version
    command(*words)
    monkeypatch.setattr(identity, "version", lambda x: "99" if x == "kvcomp" else real(x))
    assert len(command(*words)) == 2

    monkeypatch.setattr(keys, "of_kvcomp", lambda *exempt: "another engine")
    results = command(*words)
    assert "2 cells are computed again" in command.stderr
    assert "stored: kvcomp's code." in command.stderr
    assert results["setting"].str.startswith("code=").sum() == 4


class Counted(kvcomp.Benchmark):
    """It makes up as many samples as the limit asks for, and two by default."""

    most = 9

    def samples(self, limit):
        if (limit or 2) > self.most:
            raise ConnectionError("the rest of the data is away")
        return [kvcomp.Sample(**x) for x in samples(contexts=limit or 2, questions=1)]


def test_rows_stay_if_fewer_are_asked_for_or_the_rest_cannot_be_checked(command, monkeypatch):
    words = "press=none", f"benchmark={__name__}.Counted"
    assert len(command(*words, "limit=3")) == len(command(*words)) == 3
    monkeypatch.setattr(Counted, "most", 1)
    assert len(command(*words, "limit=1")) == 3


def test_a_stream_keeps_its_rows_when_a_press_that_cannot_reach_them_is_added(command):
    folder = shutil.copytree(command.model, "short")
    tiny_model(max_position_embeddings=128).save_pretrained(folder)
    rows = [{"context": "a" * n, "question": "?", "answer": "a"} for n in (20, 30, 200)]
    (command.folder / "data.json").write_text(json.dumps(rows))
    words = "model.name=short", "benchmark=file", "benchmark.path=data.json", "budget=32"
    words += "prefill_chunk_size=32", "benchmark.max_new_tokens=1"
    before = command(*words, "press=rerotated_streaming_llm").query("press != 'none'")
    after = command(*words, "press=keydiff", "limit=1").query("press == 'rerotated_streaming_llm'")
    assert len(before) == len(after) == 3
