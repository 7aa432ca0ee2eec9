"""The real command on a pretend GPU, with no option that names a device or a kernel."""

import re

import pytest
from pandas.testing import assert_frame_equal

from kvcomp.attention.gpu import triton_launch
from kvcomp.engine import cuda_graphs as step_graphs
from tests.evaluation.command import samples
from tests.support.pretend import PretendCuda

LAYERS, CONTEXTS, STEPS = 3, 2, 5


def test_a_sweep_takes_the_gpu_kernels_and_seldom_waits(command):
    cells = ["press=knorm,snapkv,ada_snapkv", "ratio=0.25,0.5,0.9"]
    with PretendCuda() as cuda, cuda.counting() as counts:
        cuda.read_by_reference()
        results = command(*cells)
    assert len(results) == 10 * len(command.samples)
    assert counts.operations["_flash_attention_forward"] >= LAYERS  # the prefill
    assert counts.launches["key_scores"] == CONTEXTS + 1  # and one, to check the kernel
    assert counts.launches["read_pieces"] > 0
    assert not [name for name in counts.operations if "dot_product" in name]
    ours = {x: n for x, n in counts.waits.items() if x.startswith(("press", "engine/"))}
    assert sum(ours.values()) <= 2 * CONTEXTS + STEPS, ours


@pytest.mark.slow
def test_the_main_job_replays_its_steps_with_no_fallback_and_the_same_answers(command):
    endless = {"eos_token_id": 999}
    rows = samples(contexts=2, questions=1, length=140, generation=endless)
    command.use([x | {"max_new_tokens": 20 - 6 * i} for i, x in enumerate(rows)])
    # Fewer rows than answers, so that questions join a running batch.
    job = ["press=snapkv,ada_snapkv,kvzip,rkv,h2o", "ratio=0.5,0.75", "batch_size=8"]

    def run(cuda_graphs):
        step_graphs._warn_once.cache_clear()
        triton_launch.warn_once.cache_clear()
        with PretendCuda() as cuda, cuda.counting() as counts:
            cuda.read_by_reference()
            results = command(*job, f"model.cuda_graphs={cuda_graphs}", out=str(cuda_graphs))
        [log] = command.folder.glob(f"{cuda_graphs}/logs/*/0/kvcomp.log")
        warned = re.findall(r"\[(?:WARNING|ERROR)\] - (.*)", log.read_text())
        # Every fallback is a warning. The one that is left is about what random weights write.
        assert all("replies hold special tokens" in message for message in warned), warned
        return results, counts.operations["graph"]

    (replayed, replays), (launched, none) = run(True), run(False)
    assert replays > 0 and none == 0
    assert len(replayed) == 10 * len(rows) and replayed["evicts_while_decoding"].sum() == 6
    assert_frame_equal(replayed, launched)
