"""The comparison that a GPU kernel must pass before it is used."""

import pytest
import torch

from kvcomp.attention.gpu import triton_launch

ONES, CPU = torch.ones(4), torch.device("cpu")


@pytest.fixture(autouse=True)
def _nothing_checked(monkeypatch):
    monkeypatch.setattr(triton_launch, "_usable", {})


def passes(ours_and_expected):
    return triton_launch.passes_first_use("made-up", "variant", CPU, ours_and_expected)


@pytest.mark.parametrize("ours", [1.05 * ONES, ONES * torch.nan])
def test_a_mismatch_is_an_error_each_time(ours):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'made-up kernel.*backend="sdpa"'):
            passes(lambda: (ours, ONES))


def test_a_reference_that_overflows_puts_the_comparison_off():
    assert passes(lambda: (ONES, ONES * torch.inf))
    with pytest.raises(RuntimeError, match="away from its reference"):
        passes(lambda: (2 * ONES, ONES))


def test_autocast_does_not_round_the_reference():
    large = torch.tensor([[1001.0]])
    with torch.autocast("cpu", torch.bfloat16):
        assert passes(lambda: (ONES[:1], (large @ ONES[:1, None] - 1000)[0]))


def test_nothing_is_compared_or_used_unchecked_while_a_graph_is_recorded(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(triton_launch, "is_capturing", lambda device: True)
        assert not passes(lambda: pytest.fail("it was compared"))
    assert passes(lambda: (ONES, ONES))
