"""The real command on a pretend GPU, with no option that names a device or a kernel."""

from tests.support.pretend import PretendCuda

LAYERS, CONTEXTS, STEPS = 3, 2, 5


def test_a_sweep_takes_the_gpu_kernels_and_seldom_waits(command):
    cells = ["press=knorm,snapkv,ada_snapkv", "ratio=0.25,0.5,0.9"]
    with PretendCuda() as cuda, cuda.counting() as counts:
        cuda.read_by_reference()
        results = command(*cells)
    assert len(results) == 10 * len(command.samples)
    assert counts.operations["_flash_attention_forward"] >= LAYERS  # the prefill
    assert counts.launches["key_scores"] == CONTEXTS * LAYERS + 1  # and one, to check the kernel
    assert counts.launches["read_pieces"] > 0
    assert not [name for name in counts.operations if "dot_product" in name]
    ours = {x: n for x, n in counts.waits.items() if x.startswith(("press", "engine/"))}
    assert sum(ours.values()) <= CONTEXTS * (LAYERS + 1) + STEPS, ours
