"""The real command on a pretend GPU, with no option that names a device or a kernel."""

from kvcomp.attention import gather, masked
from tests.support.pretend import PretendCuda

LAYERS, CONTEXTS = 3, 2


def test_a_sweep_takes_the_gpu_kernels_and_seldom_waits(command):
    cells = ["press=knorm,snapkv,ada_snapkv", "ratio=0.25,0.5,0.9"]
    with PretendCuda() as cuda, cuda.counting() as counts:
        cuda.computed_by(gather, "attend", lambda x: masked.attend(x, fused=False))
        results = command(*cells)
    assert len(results) == 10 * len(command.samples)
    print(counts.waits, counts.launches, counts.operations.total(), counts.operations)
    assert 0
