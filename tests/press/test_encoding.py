"""Presses that encode entries or give them a bias: what they return is what attention reads."""

import sys
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import StaticCache

import kvcomp
import presses as p
from kvcomp import MinMaxCodec, RotatedCodec
from kvcomp.attention import merge
from kvcomp.cache import codecs
from kvcomp.cache.dense import unpack
from kvcomp.cache.host import placed
from kvcomp.engine.request import Request
from tests.support.coding import STEPS, ByChannelCodec, Encoding, mixed, with_bias
from tests.support.engine import Bench, limit_tails
from tests.support.marks import no_warnings, slow_after
from tests.support.reference import assert_equal_logits, reference_logits_over
from tests.support.runs import compress, feed, go_on, headwise, reachable_storages
from tests.support.tiny import random_ids, tiny_model, tiny_pipeline

IDS, LENGTH = random_ids(1, 58), 50
TEXT = "The quick brown fox jumps over the lazy dog, twice."
each_step = pytest.mark.parametrize("step", STEPS)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setitem(merge._DECODED_ELEMENTS, "cpu", 7 * 2 * 32)


@dataclass
class Doing(kvcomp.Press):
    action: object
    edits = True

    def compress(self, layer):
        return self.action(layer)


def stored(context, layer=1):
    return unpack(context._context.stack.segments(layer))


@each_step
@pytest.mark.parametrize("backend", [None, "sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_the_model_reads_the_decoded_entries_with_their_bias(family, backend, step, small_tiles):
    model, press = tiny_model(family), Encoding(step)
    cache = compress(model, press, IDS[:, :LENGTH])
    expected = reference_logits_over(model, press.left, LENGTH, IDS[0, LENGTH:])
    if backend is None:
        model.config._attn_implementation = "sdpa"
    assert_equal_logits(go_on(model, cache, IDS[:, LENGTH:], backend)[0], expected)


@pytest.mark.parametrize("step", ["mixed", "own"])
def test_a_static_cache_reads_them_too(model, step):
    press = Encoding(step)
    cache = compress(model, press, IDS[:, :LENGTH], StaticCache(model.config, 70))
    expected = reference_logits_over(model, press.left, LENGTH, IDS[0, LENGTH:])
    assert_equal_logits(go_on(model, cache, IDS[:, LENGTH:])[0], expected)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("steps", [["bias", "mixed", "rotated"], list(STEPS)])
def test_cells_of_every_coding_share_a_prefill_and_a_batch(family, steps, monkeypatch, small_tiles):
    monkeypatch.setattr(Encoding, "answer_rounding", kvcomp.AnswerRounding())  # as the reference
    limit_tails(monkeypatch, 4)
    model = tiny_model(family)
    model.config._attn_implementation = "sdpa"
    bench, presses = Bench(model), [Encoding(step) for step in steps]
    plans = bench.plans(TEXT, [*presses, headwise(0.1), headwise(0.2)])
    question, given = bench.question("Who?"), [9, 40, 77]
    answers = bench.run(Request(x, question, given_answer=given) for x in plans)
    ids = torch.tensor(question.ids.tolist() + given)
    for press, answer in zip(presses, answers, strict=False):
        expected = reference_logits_over(model, press.left, answer.context.length, ids)
        assert_equal_logits(answer.logits, expected[-4:])


@pytest.mark.parametrize("step", slow_after(1, STEPS))
def test_they_pass_check_press(step):
    @dataclass
    class Stateless(kvcomp.Press):
        edits = True

        def compress(self, layer):
            return STEPS[step](layer)

    kvcomp.check_press(Stateless())


def test_check_press_wants_a_bias_declared():
    press = Doing(with_bias)
    press.edits = False
    with pytest.raises(AssertionError, match="must not give entries a bias, unless edits=True"):
        kvcomp.check_press(press)


@each_step
def test_a_saved_context_holds_the_same_entries_and_bytes(pipe, step, tmp_path):
    context = pipe.compress(TEXT, press=Encoding(step))
    context.save(tmp_path / "context")
    loaded = kvcomp.CompressedContext.load(tmp_path / "context")
    assert loaded.cache_bytes == context.cache_bytes
    assert loaded.cache_bytes == sum(reachable_storages(context._context.stack).values())
    assert loaded.kept_mask(1).sum() == (stored(context).positions >= 0).sum()
    logits = (go_on(pipe.model, x.to_cache(pipe.model), IDS[:, :5]) for x in (loaded, context))
    assert torch.equal(*logits)


def test_a_file_names_the_codec_that_is_missing(pipe, tmp_path, monkeypatch):
    pipe.compress(TEXT, press=Encoding("own")).save(tmp_path / "context")
    monkeypatch.delitem(codecs._DEFINED, "tests.support.coding.ByChannelCodec")
    type("ByChannelCodec", (kvcomp.Codec,), {"__module__": "tests.other"})  # must not be taken
    with pytest.raises(ValueError, match=r"coding\.ByChannelCodec, which is not defined"):
        kvcomp.CompressedContext.load(tmp_path / "context")


def test_the_bytes_are_the_codes_and_all_their_side_information():
    pipe = tiny_pipeline(tiny_model(head_dim=64))
    press = Doing(lambda x: with_bias(STEPS["rotated"](x), torch.float16))
    codes, gains, bias, position = 32 + 24, 2, 2, 2
    means, balance, gain_ranges, offsets = 2 * 128, 128, 2 * 8, 3 * 4
    per_head = 1000 * (codes + gains + bias + position) + means + balance + gain_ranges
    assert pipe.compress("x" * 994, press=press).cache_bytes == 3 * (2 * per_head + offsets)


def test_positions_widen_where_16_bits_cannot_hold_them():
    def late(layer):
        inputs = replace(layer._inputs, rows=(layer._inputs.rows[0]._replace(seen=2**15 + 1),))
        moved = layer.positions + inputs.seen - layer.seen
        return replace(layer, positions=moved, _inputs=inputs)

    assert stored(tiny_pipeline().compress(TEXT, press=Doing(late))).positions.max() == 2**15


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize(
    "family, press, bits",
    slow_after(
        1,
        [
            ("llama", Encoding("own"), None),
            ("llama", Encoding("narrow"), None),
            ("gemma2", Encoding("own"), None),
            ("llama", p.DecodingPress(p.KnormPress(), 99, 9999), 4),
        ],
    ),
)
def test_a_step_allocates_nothing_that_grows_with_the_context(family, press, bits, monkeypatch):
    monkeypatch.setitem(merge._DECODED_ELEMENTS, "cpu", 64 * 2 * 32)
    model = tiny_model(family)
    model.config._attn_implementation = "sdpa"
    bench, largest = Bench(model), []
    for repeats in (10, 30):
        contexts = bench.compress(TEXT * repeats, [press], bits=bits)
        answers = bench.engine.generate(
            [Request(*contexts, bench.question("?"), bench.decoding(3))]
        )
        with LargestTensor() as seen:
            list(answers)
        largest.append(seen.nbytes)
    assert largest[0] == largest[1]


@pytest.mark.slow
def test_a_compiled_step_decodes_them_too(model):
    press = Encoding("mixed")
    cache = compress(model, press, IDS[:, :LENGTH], StaticCache(model.config, 70))
    expected = reference_logits_over(model, press.left, LENGTH, IDS[0, LENGTH : LENGTH + 1])
    with kvcomp.attach(model):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_equal_logits(feed(compiled, cache, IDS[:, LENGTH : LENGTH + 1])[0], expected)


# No entry is rounded twice.


def entries_by_place(layer):
    return {
        (head, int(position)): torch.cat([layer.keys[head, slot], layer.values[head, slot]])
        for head, positions in enumerate(layer.positions)
        for slot, position in enumerate(positions)
        if position >= 0
    }


@pytest.mark.parametrize(
    "action, bits",
    [
        (mixed, None),
        (lambda x: x.encode(RotatedCodec(2), RotatedCodec(2)), None),
        (lambda x: x.encode(ByChannelCodec()), None),
        (lambda x: x, 8),
    ],
)
def test_entries_keep_their_codes_through_later_evictions(pipe, action, bits):
    press = p.ComposedPress([p.KnormPress(budget=45), Doing(action)])
    chat = pipe.chat(TEXT, press=press, bits=bits, recompress=True, max_new_tokens=2)
    before = entries_by_place(stored(chat.context))
    for _ in range(3):
        chat.ask("And?")
    after = entries_by_place(stored(chat.context))
    survivors = before.keys() & after.keys()
    assert 20 < len(survivors) < len(before) == len(after)
    for place in survivors:
        torch.testing.assert_close(after[place], before[place], atol=2e-6, rtol=0)


def test_bits_leave_encoded_entries_alone_and_say_so(pipe):
    press = Doing(lambda x: x.encode(keys=RotatedCodec(3)))
    with pytest.warns(UserWarning, match="bits=4 applies only to the entries that the press left"):
        both = stored(pipe.compress(TEXT, press=press, bits=4))
    assert both.keys.equal(stored(pipe.compress(TEXT, press=press)).keys)
    assert both.values.equal(stored(pipe.compress(TEXT, bits=4)).values)


def test_a_second_codec_is_refused(pipe):
    press = Doing(lambda x: x.encode(MinMaxCodec(8)).encode(MinMaxCodec(4)))
    with pytest.raises(kvcomp.UnsupportedError, match="would round them a second time"):
        pipe.compress(TEXT, press=press)


def _in_place(layer, keys):
    layer.keys.copy_(keys)
    return layer


@pytest.mark.parametrize(
    "change", [lambda x, keys: x.edit(keys=keys), lambda x, keys: replace(x, keys=keys), _in_place]
)
def test_an_edited_key_is_stored_as_edited_and_the_rest_keep_their_codes(pipe, change):
    left = {}

    def action(layer):
        layer = layer.encode(RotatedCodec(3), RotatedCodec(3))
        left[layer.index] = change(layer, layer.keys + (layer.positions == 7)[..., None])
        return left[layer.index]

    with pytest.warns(UserWarning, match="have lost their codes"):
        context = pipe.compress(TEXT, press=Doing(action))
    torch.testing.assert_close(stored(context).keys, left[1].keys)
    sides = [(x.lengths[0], sorted(x.codings)) for x in context._context.stack.segments(1)]
    assert sides == [(1, ["values"]), (context.num_tokens - 1, ["keys", "values"])]


@no_warnings
def test_editing_warns_of_nothing_where_no_code_is_lost(pipe):
    def action(layer):
        layer = layer.encode(RotatedCodec(3))
        layer = layer.edit(keys=layer.keys + (layer.positions < 2)[..., None])
        return layer.encode(RotatedCodec(3), where=layer.positions == 0).keep(layer.positions != 1)

    assert stored(pipe.compress(TEXT, press=Doing(action))).positions[0, :2].tolist() == [0, 2]
    press = p.KeyRerotationPress(p.KnormPress(budget=45))
    pipe.chat(TEXT, press=press, bits=8, recompress=True, max_new_tokens=2).ask("And?")


def test_keep_holds_what_a_scratch_tensor_held_at_the_time(pipe):
    def action(layer):
        values, note = torch.ones_like(layer.values), torch.ones(layer.positions.shape)
        layer.notes["mine"] = note
        kept = layer.keep(layer.positions > 3), layer.edit(values=values).keep(layer.positions > 3)
        values.zero_(), note.zero_()
        return kept[layer.index % 2]

    stack = pipe.compress(TEXT, press=Doing(action))._context.stack
    assert stack.layers[0][0].notes["mine"].eq(1).all() and stack.layers[1][0].values.eq(1).all()


def test_a_later_press_sees_the_bias_in_its_attention(pipe):
    def action(layer):
        [before], biased = layer.attention_weights(), with_bias(layer)
        [after], factors = biased.attention_weights(), biased.bias.exp()[:, None, None]
        torch.testing.assert_close(after, before * factors / (before * factors).sum(-1, True))
        return layer

    pipe.compress(TEXT, press=Doing(action))


def test_bits_need_no_other_package(pipe, monkeypatch):
    for name in [x for x in sys.modules if x.startswith("hqq")] + ["hqq"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert pipe.compress(TEXT, bits=4).cache_bytes < pipe.compress(TEXT).cache_bytes / 3


CODEBOOK = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class NearestCodec(kvcomp.Codec):
    """It makes its table anew at each call."""

    scale: float = 1.0

    def encode(self, vectors, positions):
        codebook = self.scale * CODEBOOK
        codes = torch.cdist(vectors, codebook[None]).argmin(2).byte()
        return kvcomp.Encoded(codes, tables={"codebook": codebook})

    def decode(self, encoded, positions, size):
        return encoded.tables["codebook"][encoded.codes.long()]


@pytest.mark.parametrize("scales, tables", [((1, 1, 1), 1), ((1, 2, 1), 2), ((1, 2, 3), 3)])
def test_a_table_that_layers_and_sides_share_is_held_and_counted_once(tmp_path, scales, tables):
    pipe = tiny_pipeline()
    press = Doing(lambda x: x.encode(*[NearestCodec(scales[x.index])] * 2))
    context = pipe.compress("x" * 94, press=press)
    codes, position, offsets = 2, 2, 3 * 4
    expected = 3 * (2 * 100 * (codes + position) + offsets) + tables * CODEBOOK.nbytes
    context.save(tmp_path / "context")
    loaded = kvcomp.CompressedContext.load(tmp_path / "context")
    assert context.cache_bytes == loaded.cache_bytes == expected
    moved = placed(loaded._context.stack, lambda _: torch.device("meta")).layers
    codings = [x for [segment] in moved.values() for x in segment.codings.values()]
    assert len({id(x.tables["codebook"]) for x in codings}) == tables
    assert (tmp_path / "context").stat().st_size < expected + CODEBOOK.nbytes
    for cache in (loaded.to_cache(pipe.model), compress(pipe.model, press, random_ids(1, 100))):
        assert expected <= kvcomp.cache_bytes(cache) < expected + 64
