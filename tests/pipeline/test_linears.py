import pytest
import torch
from torch import nn

from kvcomp.pipeline.linears import spread_linears

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("shape", [(1, 1), (1,), (5, 1), (3, 7), (2, 40), (0, 1)])
@pytest.mark.parametrize(("width", "bias"), [(256, False), (258, True)])
def test_a_spread_layer_gives_the_product(shape, width, bias):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(300, width, bias=bias), torch.randn(*shape, 600)[..., ::2]
    expected = inputs.double() @ layer.weight.double().T + (layer.bias.double() if bias else 0)
    with torch.no_grad(), spread_linears(layer):
        assert "forward" in vars(layer)
        torch.testing.assert_close(layer(inputs), expected.float())


def test_layers_are_left_as_they_were_found():
    plain, own, hooked = layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3)))
    own.forward = torch.neg
    hooked.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(KeyboardInterrupt), spread_linears(layers), spread_linears(layers):
        assert own.forward is torch.neg
        assert "forward" not in vars(hooked)
        raise KeyboardInterrupt
    assert "forward" not in vars(plain)
    assert own.forward is torch.neg


def test_autocast_keeps_its_dtype():
    layer = nn.Linear(256, 256)
    with torch.autocast("cpu", torch.bfloat16), spread_linears(layer):
        assert layer(torch.ones(1, 256)).dtype == torch.bfloat16
