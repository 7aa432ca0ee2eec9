"""Bad input is refused by name before a model is touched or a folder is made."""

import subprocess
import sys

import pytest

from kvcomp.evaluation.launch.compose import Cell
from kvcomp.evaluation.sweep.model import Model


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("press=keydif", ["no press 'keydif'", "Did you mean 'keydiff'", "streaming_llm"]),
        ("press=knorm,snapk", ["no press 'snapk'", "ada_snapkv"]),
        ("benchmark=neddle", ["no benchmark 'neddle'", "needle"]),
        ("model=Qwen/Qwen3-8B", ["qwen3_8b", "model.name=Qwen/Qwen3-8B"]),
        ("ratoi=0.5", ["no option 'ratoi'", "Did you mean 'ratio'", "query_aware"]),
        ("ratoi=0.5,0.75", ["no option 'ratoi'", "query_aware"]),
        ("press=knorm,snapkv press.window=4", ["'press.window'", "press.window_size"]),
        ("press=snapkv +press.windw=4", ["SnapKVPress option 'windw'", "kernel_size"]),
        ("benchmark=needle benchmark.depth=0.5", ["'benchmark.depth'", "benchmark.lengths"]),
        ("model.dtyp=float16", ["'model.dtyp'", "model.dtype"]),
        ("+model.load_in_4bit=true", ["+model.kwargs.load_in_4bit"]),
        ("model.dtype=half", ["no dtype 'half'", "bfloat16"]),
        ("ratio=0.5,1", ["ratio is the share removed", "got 1."]),
        ("ratio=1.5", ["got 1.5"]),
        ("ratio=-0.1", ["got -0.1"]),
        ("ratio=nan", ["got nan"]),
        ("ratio=half", ["got 'half'"]),
        ("ratio=0.5 budget=64", ["ratio or budget, not both"]),
        ("budget=0", ["budget must be a whole number"]),
        ("limit=0", ["limit must be a whole number"]),
        ("shards=0", ["shards must be a whole number"]),
        ("query_aware=maybe", ["query_aware must be true or false"]),
        ("memory_limit_gb=-1", ["memory_limit_gb must be a number above 0"]),
        ("press=ada_snapkv press.alpha_safeguard=2", ["ada_snapkv", "alpha_safeguard must be"]),
        ("press=channel", ["press channel, press.path has no default"]),
        ("press=knorm,broken budget=64", ["broken takes a ratio, and no budget"]),
        ("press._target_=nowhere.Press", ["nowhere"]),
        ("ratio=interval(0,1)", ["not a list of values"]),
        ("+tempreture=0.7", ["Nothing reads tempreture"]),
        ("++ratoi=0.5,0.7", ["Nothing reads ratoi", "Did you mean 'ratio'"]),
        ("+my.a=4 +my.b=8 limit=${my.a}", ["Nothing reads my.b"]),
        ("+model.kwargs.temperature=0.7", ["model.kwargs.temperature would have no effect"]),
        ("benchmark.path=[it's]", ["cannot be read"]),
        ("budget=range(1,101) seed=range(100)", ["10,000 cells (100 budget x 100 seed)", "5,000"]),
        ("seed=range(1000000000)", ["more than 5,000 values of seed"]),
        ("shards=1000000000", ["at most 1,000"]),
        ("limit=true", ["limit must be a whole number, at least 1; got True"]),
        ("bits=8.0", ["bits must be 8, 4, or null"]),
        ("memory_limit_gb=inf", ["memory_limit_gb must be a number above 0"]),
        ("+size=0 limit=${size}", ["limit must be a whole number, at least 1; got 0"]),
        ("limit=${nowhere}", ["'nowhere' not found"]),
        ("~seed", ["The config has no seed"]),
        ("model.kwargs=3", ["+model.kwargs.KEY=VALUE; got 3"]),
        ("model.enable_thinking=1", ["model.enable_thinking must be true or false; got 1"]),
        ("+model.chat_template_kwargs.tools=1", ["model.chat_template_kwargs cannot set 'tools'"]),
        ("out=a,b", ["`out` cannot vary"]),
        ("experiment=demo,demo_condense", ["needs a command of its own"]),
        ("hydra/sweeper=basic", ["takes no sweeper"]),
        ("hydra/launcher=local,slurm", ["one value each"]),
        ("--limit=3", ["unrecognized arguments: --limit=3"]),
        ("--config-dir=nowhere", ["must be a folder; got 'nowhere'"]),
        ("keydiff", ["key=value; got 'keydiff'"]),
        ("benchmark=listed benchmark.path=absent.json", ["absent.json"]),
    ],
)
def test_bad_input_is_named(command, monkeypatch, line, phrases):
    monkeypatch.setattr(Model, "__init__", lambda *_: pytest.fail("a model was touched"))
    assert command.run(*line.split()) == 2
    for phrase in phrases:
        assert phrase in command.stderr
    assert "Traceback" not in command.stderr
    assert not (command.folder / "out").exists()


@pytest.mark.slow
def test_a_mistyped_name_is_refused_without_importing_torch(tmp_path):
    code = (
        "import sys; from kvcomp.evaluation.cli import main\n"
        "lines = 'press=keydif', 'press.windw=3', 'benchmark=neddle', 'ratio=2'\n"
        "print([main([line]) for line in lines], 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[2, 2, 2, 2] False\n", done.stderr


@pytest.mark.parametrize(
    ("line", "composed"),
    [
        ("ratio=0.5,1", 0),
        ("limit=1,0", 0),
        ("press=knorm,snapk", 0),
        ("benchmark=listed benchmark.path=absent.json", 1),
    ],
)
def test_a_large_grid_is_not_composed_to_find_a_plain_mistake(command, monkeypatch, line, composed):
    cells, real = [], Cell.options
    monkeypatch.setattr(Cell, "options", lambda cell: cells.append(cell) or real(cell))
    assert command.run("bits=null,8,4", *line.split()) == 2
    assert len(cells) == composed


def test_adding_an_option_is_advised_only_where_something_takes_it(command):
    for word, advised in {"tempreture=1": False, "model.dtyp=1": False, "press.a=1": True}.items():
        assert command.run(word) == 2
        assert ("write +" in command.stderr) == advised


def test_a_huge_context_is_refused_before_it_is_tokenised(command, pipe):
    text = "word " * 4_000_000
    (command.folder / "huge.txt").write_text(text)
    assert command.run("benchmark=file", "benchmark.path=huge.txt", "benchmark.question=Why?") == 1
    assert "characters, and kvcomp's limit is 16,777,216" in command.stderr
    with pytest.raises(ValueError, match="20,000,000 characters"):
        pipe(text, question="Why?")


def test_out_must_be_a_folder(command):
    assert command.run(out="samples.json") == 2
    assert "samples.json is a file" in command.stderr


def test_a_missing_model_does_not_stop_the_other(command):
    assert command.run(f"model.name=./absent,{command.model}", "limit=1") == 1
    assert "model.name=./absent cannot be loaded. There is no such folder." in command.stderr
    assert len(command.results()) == 2


def test_two_questions_with_one_id_are_refused(command):
    command.use([command.samples[0]] * 2)
    assert command.run() == 1
    assert "gives 2 questions the id '0-0'" in command.stderr
