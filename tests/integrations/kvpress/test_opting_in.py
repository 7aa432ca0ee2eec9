"""Importing the stand-in, and sweeping a file that knows only kvpress."""

import subprocess
import sys
from importlib import import_module
from types import ModuleType

import pytest

import kvcomp
from experiments.race.installs import ROOT
from experiments.race.setup import PEER_FOLDER, peer_python

FILE = """
from dataclasses import dataclass

from kvpress.presses.scorer_press import ScorerPress
from torch.nn.functional import cosine_similarity, normalize

CALLS = []


@dataclass
class OldPress(ScorerPress):
    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        CALLS.append(module.layer_idx)
        anchor = normalize(keys, dim=-1).mean(dim=2, keepdim=True)
        return -cosine_similarity(keys, anchor, dim=-1)


class OldMasking(OldPress):
    def compress(self, module, hidden_states, keys, values, attentions, kwargs):
        scores = self.score(module, hidden_states, keys, values, attentions, kwargs)
        ranks = scores.argsort(descending=True, stable=True).argsort()
        gone = ranks >= int(keys.shape[2] * (1 - self.compression_ratio))
        module.masked_key_indices = gone.nonzero(as_tuple=True)
        return keys, values
"""
CONFIG = ["+press._target_=old_presses.OldPress", "+press.compression_ratio=${ratio}"]
OLD = ["press=none", *CONFIG, "ratio=0.5,0.75"]


def outcomes(results, press):
    own = results[results["press"] == press].sort_values(["ratio", "sample_id"])
    assert len(own)
    return own[["ratio", "prediction", "cache_bytes"]].values.tolist()


def test_nothing_resolves_before_the_call(no_kvpress):
    with pytest.raises(ModuleNotFoundError):
        import_module("kvpress")
    kvcomp.stand_in_for_kvpress()
    kvpress = import_module("kvpress")
    kvcomp.stand_in_for_kvpress()
    assert kvpress.presses.scorer_press.ScorerPress is kvpress.ScorerPress
    assert kvpress.presses.base_press.BasePress is kvpress.BasePress
    assert issubclass(kvpress.ScorerPress, kvpress.BasePress)


def test_the_real_kvpress_is_not_replaced(no_kvpress):
    sys.modules["kvpress"] = real = ModuleType("kvpress")
    with pytest.raises(RuntimeError, match="real kvpress is imported already"):
        kvcomp.stand_in_for_kvpress()
    assert import_module("kvpress") is real


def test_what_the_stand_in_lacks_is_explained(stand_in):
    with pytest.raises(ImportError, match="`from presses import SnapKVPress`"):
        from kvpress import SnapKVPress  # noqa: F401
    with pytest.raises(ImportError, match="from presses import"):
        import_module("kvpress.presses.snapkv_press")
    with pytest.raises(ImportError, match="It has BasePress"):
        from kvpress.utils import something_else  # noqa: F401
    with pytest.raises(AttributeError, match=r"kvcomp\.KVPressPipeline"):
        _ = import_module("kvpress").KVPressTextGenerationPipeline


@pytest.mark.slow
def test_the_command_sweeps_an_unchanged_file(no_kvpress, command):
    file = command.folder / "old_presses.py"
    file.write_text(FILE)
    assert command.run(*OLD) == 2
    assert "stand_in_for_kvpress=true" in command.stderr

    results = command(*OLD, "stand_in_for_kvpress=true")
    assert len(sys.modules["old_presses"].CALLS) == 2 * 3  # once for both ratios
    ported = command("press=keydiff", "ratio=0.5,0.75", out="ported")
    assert outcomes(results, "OldPress") == outcomes(ported, "keydiff")

    file.write_text(FILE.replace("-cosine", "cosine"))
    del sys.modules["old_presses"]
    results = command(*OLD, "stand_in_for_kvpress=true")
    assert results[results["press"] == "OldPress"]["cell_id"].nunique() == 4


def test_run_sweep_takes_a_press_with_its_own_compress(stand_in, command):
    (command.folder / "old_presses.py").write_text(FILE)
    sys.path.append(str(command.folder))
    mine = {"old": import_module("old_presses").OldMasking()}
    arguments = [x for x in command.arguments("press=old,keydiff") if not x.startswith("out=")]
    results = kvcomp.run_sweep(*arguments, "ratio=0.5,0.75", out="out", presses=mine)
    assert outcomes(results, "old") == outcomes(results, "keydiff")
    results = kvcomp.run_sweep(*arguments, "byte_fraction=1/4", out="bytes", presses=mine)
    sizes = results.groupby("press")["cache_bytes"].sum()
    assert sizes["old"] == sizes["keydiff"] < sizes["none"] / 4


@pytest.mark.slow
def test_workers_stand_in_as_their_parent_does(stand_in, command):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    (command.folder / "old_presses.py").write_text(FILE)
    results = command(*OLD, "shards=2", "hydra/launcher=local", "hydra.launcher.n_jobs=2")
    assert not sys.modules["old_presses"].CALLS  # it ran elsewhere
    ported = command("press=keydiff", "ratio=0.5,0.75", out="ported")
    assert outcomes(results, "OldPress") == outcomes(ported, "keydiff")


@pytest.mark.slow
def test_three_presses_keep_what_they_keep_under_kvpress():
    if peer_python(PEER_FOLDER, install=False) is None:
        pytest.skip("needs kvpress's environment: python -m experiments.race.setup")
    command = ["-m", "experiments.kvpress_stand_in", "--model", "qwen3", "--tokens", "100"]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
