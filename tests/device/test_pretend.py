"""The pretend device notices what the other tests trust it to notice."""

import copy

import pytest
import torch

from kvcomp.attention.gpu import triton_launch
from kvcomp.cache.transfer import upload
from tests.support.pretend import PretendCuda


@pytest.fixture
def cuda():
    with PretendCuda(devices=2) as pretend:
        yield pretend


def test_a_tensor_is_where_it_was_put_and_so_is_what_comes_of_it(cuda):
    x = torch.ones(2, 3).to("cuda:1")
    made = [x + 1, x[0], x.new_zeros(1), torch.ones_like(x), x.half(), copy.deepcopy(x)]
    assert {y.device for y in made} == {torch.device("cuda:1")}
    assert x.is_cuda and x.cpu().is_cpu and torch.ones(1).is_cpu
    with torch.cuda.device(1):
        assert torch.ones(1, device="cuda").device == x.device
    assert torch.ones(1, device="cuda").device == torch.device("cuda:0")


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + torch.ones(3, device="cuda:1"),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: x.cpu()[x.long()],
        lambda x: x.__setitem__(x.long(), torch.ones(3)),
        lambda x: x.numpy(),
        lambda x: x.uniform_(generator=torch.Generator()),
        lambda x: torch.rand(1, generator=torch.Generator("cuda")),
        lambda x: x.to("cuda:2"),
    ],
)
def test_what_cuda_refuses_is_refused(cuda, mix):
    with pytest.raises((RuntimeError, TypeError), match="pretend"):
        mix(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    "waits, work",
    [
        (1, lambda x: bool(x.any())),
        (1, lambda x: int(x[0])),
        (1, lambda x: x.tolist()),
        (1, lambda x: x.cpu()),
        (1, lambda x: x.nonzero()),
        (1, lambda x: x[x > 0]),
        (1, lambda x: x[[0, 1]]),
        (1, lambda x: x[x[0]]),
        (1, lambda x: x[: x[0]]),
        (1, lambda x: x.masked_fill(x > 0, x.max())),
        (1, lambda x: torch.equal(x, x)),
        (1, lambda x: x.repeat_interleave(x)),
        (1, lambda x: torch.tensor([1], device="cuda")),
        (1, lambda x: torch.ones(3).to("cuda")),
        (1, lambda x: x.copy_(torch.ones(3))),
        (1, lambda x: torch.cuda.synchronize()),
        (0, lambda x: torch.ones(3).to("cuda", non_blocking=True)),
        (0, lambda x: x.copy_(torch.ones(3), non_blocking=True)),
        (0, lambda x: x.to("cuda:1")),
        (0, lambda x: x[x] * torch.tensor(2)),
        (0, lambda x: x.__setitem__(x > 0, 2)),
        (0, lambda x: x.repeat_interleave(2)),
        (0, lambda x: x.repeat_interleave(x, output_size=3)),
        (0, lambda x: torch.ones(3).sum().item()),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_waits_are_counted_where_they_happen(cuda, mode, waits, work):
    x = torch.ones(3, dtype=torch.long, device="cuda")
    with cuda.counting() as counts, mode():
        work(x)
    assert counts.waits.total() == waits
    assert all(site.startswith("device/test_pretend.py:") for site in counts.waits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_operations_are_those_on_the_device_that_are_no_views(cuda, mode):
    x = torch.ones(2, 3, device="cuda")
    with cuda.counting() as counts, mode():
        (x.T[1:].unsqueeze(0) + 1).float().sum()
        x.T.reshape(-1)
        torch.ones(3).exp()
    assert counts.operations == {"add": 1, "sum": 1, "clone": 1}


def test_memory_is_accounted_for(cuda):
    kept = torch.ones(100, device="cuda:1")
    kept.repeat(3)
    assert (torch.cuda.memory_allocated(1), torch.cuda.max_memory_allocated(1)) == (400, 1600)
    assert torch.cuda.memory_allocated(0) == 0


def test_a_device_draws_from_its_own_generator(cuda):
    torch.manual_seed(0)
    before, first = torch.get_rng_state(), torch.rand(3, device="cuda")
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(0)
    assert torch.equal(first, torch.rand(3, device="cuda"))


def test_a_launch_is_counted_and_must_be_on_the_current_device(cuda):
    kernel = triton_launch.load("kernels.doubling")
    cuda.stand_ins["doubling"] = lambda grid, x: x.mul_(2)
    x = torch.ones(1, device="cuda:1")
    with pytest.raises(AssertionError, match="launched on cuda:0"):
        kernel[1,](x)
    with cuda.counting() as counts, torch.cuda.device(x.device):
        kernel[1,](x)
    assert counts.launches == counts.operations == {"doubling": 1} and x.item() == 2


def test_nothing_is_left_behind():
    before = torch.cuda.is_available, torch.Generator
    with PretendCuda():
        x = torch.ones(1, device="cuda")
    assert (torch.cuda.is_available, torch.Generator) == before and x.is_cpu


def test_a_copy_to_the_host_arrives_with_its_event_and_later_work_stays_queued(cuda):
    x, event = torch.ones(2, device="cuda"), torch.cuda.Event()
    with cuda.counting() as counts:
        copy = x.to("cpu", non_blocking=True)
        event.record()
        x.neg_()
        assert copy.tolist() != [1, 1]
        event.synchronize()
        assert copy.tolist() == [1, 1] and cuda.queued == ["neg_"]
        assert x.tolist() == [-1, -1]
    assert counts.left_queued == [["neg_"], []]


def test_a_large_copy_to_the_device_waits_unless_it_is_pinned(cuda):
    large, device = torch.arange(2**14), torch.device("cuda")
    with cuda.counting() as pageable:
        large.to(device, non_blocking=True)
    with cuda.counting() as pinned:
        uploaded = upload(large, device)
    assert (pageable.waits.total(), pinned.waits.total()) == (1, 0)
    assert uploaded.cpu().equal(large)
