"""Pretend CUDA devices, so that the code a GPU would run can be tested on a CPU.

    with PretendCuda() as cuda:
        model.to("cuda", torch.bfloat16)
        with cuda.counting() as counts:
            ...
    assert counts.waits.total() < 10, counts.waits

It shows which code runs, that no devices are mixed, and how often the host waits for the device
or gives it work. It shows what work a wait leaves queued, and a copy to the host arrives only with
a wait. It shows nothing of speed, of other races, or of what CUDA's own kernels compute.
"""

from tests.support.pretend.counts import Counts as Counts
from tests.support.pretend.device import PretendCuda as PretendCuda
