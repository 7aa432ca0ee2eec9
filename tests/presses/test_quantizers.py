"""KIVI and TurboQuant against their formulas."""

import numpy as np
import pytest
import torch

import kvcomp
import presses as p
from kvcomp.cache.codecs import rotation
from presses.kivi import KIVIKeyCodec, KIVIValueCodec
from tests.support.runs import compress, headwise
from tests.support.stock import Reading
from tests.support.tiny import random_ids, tiny_model

IDS = random_ids(1, 70)
TEXT = "The ferry leaves at 7:40, and then it rains all day. " * 2


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def on_a_grid(numbers, bits):
    """Each number's nearest of 2^bits even steps between the two extremes, in float16."""
    grid = np.linspace(float(np.float16(numbers.min())), float(np.float16(numbers.max())), 2**bits)
    return grid[np.abs(numbers[:, None] - grid).argmin(1)]


def before_and_after(model, press, first):
    def both(layer):
        layer = first.compress(layer)
        return layer, press.compress(layer)

    reading = Reading(both)
    compress(model, reading, IDS)
    return reading.found.values()


@pytest.mark.parametrize("bits", [2, 4])
def test_kivi_groups_the_kept_entries_of_each_head(model, bits):
    for layer, coded in before_and_after(model, p.KIVIPress(bits, 6, 10), headwise(0.4)):
        for head, positions in enumerate(layer.positions.tolist()):
            keys, values = (x[head].double().numpy() for x in (layer.keys, layer.values))
            old = [slot for slot, position in enumerate(positions) if 0 <= position < 60]
            groups = [old[start : start + 6] for start in range(0, len(old) - 5, 6)]
            for group in groups:
                for channel in range(16):
                    keys[group, channel] = on_a_grid(keys[group, channel], bits)
                for slot in group:
                    for channels in (slice(0, 6), slice(6, 12), slice(12, 16)):
                        values[slot, channels] = on_a_grid(values[slot, channels], bits)
            assert coded.encoded[head].sum() == 6 * len(groups) > 0
            np.testing.assert_allclose(coded.keys[head], keys, atol=1e-5)
            np.testing.assert_allclose(coded.values[head], values, atol=1e-5)


def test_two_bits_of_kivi_measure_three():
    model = tiny_model(attention="sdpa", head_dim=64).bfloat16()
    cache = compress(model, p.KIVIPress(residual_length=0), random_ids(1, 256))
    entries = 3 * 2 * 256
    extra = entries * 2 + entries // 32 * 8  # positions, and where each group starts
    assert 0 <= kvcomp.cache_bytes(cache) - extra - entries * 128 * 3 // 8 < 256


@pytest.mark.parametrize("codec", [KIVIKeyCodec(2, 4), KIVIValueCodec(2, 4)])
def test_a_constant_group_is_exact_and_any_subset_decodes(codec):
    vectors, positions = noise(2, 8, 7), torch.arange(0, 24, 3).repeat(2, 1)
    vectors[0, :4, :4], positions[1, :4] = 1.5, -1
    encoded = codec.encode(vectors, positions)
    whole = codec.decode(encoded, positions, 7)
    assert whole[0, :4, :4].eq(1.5).all() and encoded.codes.shape == (2, 8, 2)
    scales = None if encoded.scales is None else encoded.scales[:, 5::2]
    some = kvcomp.Encoded(encoded.codes[:, 5::2], scales, encoded.tables)
    assert codec.decode(some, positions[:, 5::2], 7).equal(whole[:, 5::2])


@pytest.mark.parametrize("bits, error", [(2, 0.1175), (3, 0.03454), (4, 0.009497)])
def test_turboquant_has_the_error_of_a_lloyd_max_quantizer(bits, error):
    """Max's figures for a Gaussian, which the paper rounds to 0.117, 0.03 and 0.009."""
    model = tiny_model(attention="sdpa", head_dim=256, num_hidden_layers=1)
    [(layer, coded)] = before_and_after(model, p.TurboQuantPress(bits), p.KnormPress())
    for before, after in ((layer.keys, coded.keys), (layer.values, coded.values)):
        shares = (before - after).square().sum(2) / before.square().sum(2)
        assert float(shares.mean()) == pytest.approx(error, rel=0.05)


def test_turboquant_rounds_the_rotated_direction_and_keeps_the_length(model):
    levels = np.array([-1.510, -0.4528, 0.4528, 1.510]) / 4  # Max's, for a variance of 1/16
    turn = rotation(16, torch.device("cpu")).double().numpy()
    [(layer, coded), *_] = before_and_after(model, p.TurboQuantPress(2), p.KnormPress())
    for before, after in ((layer.keys, coded.keys), (layer.values, coded.values)):
        lengths = np.linalg.norm(before.double().numpy(), axis=2, keepdims=True)
        directions = before.numpy() / lengths @ turn
        nearest = levels[np.abs(directions[..., None] - levels).argmin(3)]
        clear = np.abs(np.abs(directions) - levels[2:].mean()) > 1e-3  # the levels have 4 digits
        found = after.numpy() / lengths @ turn  # a length is stored in one byte
        np.testing.assert_allclose(found[clear], nearest[clear], rtol=5e-3)


@pytest.mark.parametrize("press", [p.KIVIPress(2, 8, 10), p.TurboQuantPress(2)])
def test_no_entry_is_rounded_twice(pipe, press):
    """In layer 0, whose keys and values do not depend on the cache."""
    views = []

    class Watched(kvcomp.Press):
        edits = True

        def compress(self, layer):
            coded = press.compress(layer)
            if layer.index == 0:
                views.append(coded)
            return coded

    pipe.compress(TEXT, press=Watched(), prefill_chunk_size=37)
    first, *_, last = views
    count = int(first.encoded[0].sum())
    assert 0 < count < last.encoded[0].sum()
    assert last.keys[:, :count].equal(first.keys[:, :count])
    assert last.values[:, :count].equal(first.values[:, :count])


@pytest.mark.parametrize("build", [p.KIVIPress, p.TurboQuantPress])
@pytest.mark.parametrize("bits", [0, 9, 2.0, True])
def test_other_widths_are_refused(build, bits):
    with pytest.raises(ValueError, match="bits must be"):
        build(bits)
