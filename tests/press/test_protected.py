"""`ProtectedPress`: what it promises under each kind of press, and what it refuses."""

from dataclasses import dataclass

import pytest
import torch

import kvcomp
import presses as p
from kvcomp import ProtectedPress
from kvcomp.cache.dense import unpack
from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Request
from kvcomp.prompt.builder import Prompt
from presses._references import Chunk, measure
from tests.press.test_roles import said
from tests.support.agents import TIDE, agent_tokenizer
from tests.support.engine import Bench, shapes_fed
from tests.support.marks import slow_after
from tests.support.reference import assert_equal_logits, reference_logits
from tests.support.tiny import tiny_model, tiny_pipeline

LETTERS = "s" * 14 + "u" * 20 + "t" * 6 + "u" * 24
OPENING, PROTECTED = Prompt(said(LETTERS)), [*range(14), *range(34, 40)]
BUDGET = 32
SNAP = p.SnapKVPress(budget=BUDGET, window_size=4)


@dataclass(frozen=True)
class OwnSort(kvcomp.Press):
    """It knows nothing of ranks or of protection."""

    budget: int

    def compress(self, layer):
        best = layer.values.norm(dim=-1).topk(self.budget).indices
        return layer.keep(torch.zeros_like(layer.reachable).scatter(1, best, True))


class Newest(kvcomp.SizedPress):
    def compress(self, layer):
        return layer.keep_sections((layer.seen - self.quota(layer), layer.seen))


def protected(press):
    return ProtectedPress(press, ("system", "tool"))


def compressed(bench, *presses, prompt=OPENING, **options):
    return bench.engine.compress(prompt, presses, template=bench.template, **options)


def stored(context):
    return {index: unpack(context.stack.segments(index)) for index in context.stack.layers}


def kept(context):
    layers = stored(context).items()
    return {i: [[at for at in own if at >= 0] for own in x.positions.tolist()] for i, x in layers}


def heads(context):
    return [head for layer in kept(context).values() for head in layer]


def assert_kept_as_they_were(context, whole):
    for ours, theirs in zip(stored(context).values(), stored(whole).values(), strict=True):
        own = torch.isin(ours.positions, torch.tensor(PROTECTED))
        assert own.sum(1).tolist() == [len(PROTECTED)] * len(own)
        assert torch.equal(ours.keys[own], theirs.keys[:, PROTECTED].flatten(0, 1))
        assert torch.equal(ours.values[own], theirs.values[:, PROTECTED].flatten(0, 1))
        assert ours.bias is None or not ours.bias[own].any()


@pytest.mark.parametrize(
    "press",
    slow_after(
        7,
        [
            p.AdaKVPress(SNAP),
            p.PyramidKVPress(budget=BUDGET, window_size=4),
            p.KVzipPress(budget=BUDGET),
            p.MergingPress(p.KnormPress(budget=BUDGET)),
            p.ComposedPress([p.KnormPress(0.1), p.ChunkPress(p.KeyDiffPress(budget=BUDGET), 10)]),
            OwnSort(BUDGET),
            Newest(budget=BUDGET),
            p.CAKEPress(cache_size=BUDGET, window_size=4, cascading=True),
            p.H2OPress(budget=BUDGET),
            p.BlockPress(p.KeyDiffPress(budget=BUDGET), 8),
            p.ChunkKVPress(SNAP, 4),
            p.KVComposePress(budget=BUDGET),
            p.AttentionMatchingPress(budget=BUDGET),
            p.FitPress(SNAP, effort="low"),
            p.LatentCompactionPress(budget=BUDGET, answers=1, steps=1, layer_steps=1),
        ],
    ),
    ids=lambda press: type(press).__name__,
)
def test_protected_entries_stay_as_they_were_and_the_budget_is_met(model, press):
    bench = Bench(model)
    whole, context = compressed(bench, None, protected(press))
    assert_kept_as_they_were(context, whole)
    assert context.stack.entries == BUDGET * context.stack.heads


def test_a_ratio_keeps_the_best_of_the_others_and_equals_masking(model):
    bench, question = Bench(model), said("uuua", seed=1)
    [whole], [context] = (compressed(bench, x) for x in (None, protected(p.KnormPress(0.75))))
    others, expected = torch.tensor([i for i, x in enumerate(LETTERS) if x == "u"]), {}
    for index, layer in stored(whole).items():
        shortest = layer.keys[:, others].norm(dim=-1).argsort(stable=True)[:, : 44 // 4]
        expected[index] = [sorted(PROTECTED + own) for own in others[shortest].tolist()]
    assert kept(context) == expected

    [answer] = bench.run([Request(context, question, given_answer=[])])
    ids = torch.cat([OPENING.tokens.ids, question.ids])
    assert_equal_logits(answer.logits, reference_logits(model, ids, [(64, expected)])[-1:])


def test_the_ratios_of_a_sweep_share_one_replay(model):
    bench, fed = Bench(model), shapes_fed(model)
    presses = [protected(p.KVzipPress(x, kvzip_plus_normalization=True)) for x in (0.5, 0.75)]
    together = compressed(bench, *presses)
    assert len(fed) == 2  # the prefill and the replay
    assert [x.stack.entries / x.stack.heads for x in together] == [20 + 22, 20 + 11]
    assert kept(together[1]) == kept(*compressed(bench, presses[1]))


def test_rows_in_bulk_keep_their_own_protected_tokens(model):
    bench, press, lengths = Bench(model), ProtectedPress(p.StreamingLLMPress(budget=8)), (5, 0, 6)
    plans = [PlannedContext(Prompt(said("s" * x + "u" * (20 - x))), press) for x in lengths]
    for answer, first in zip(bench.run(map(Request, plans)), (5, 4, 6), strict=True):
        assert heads(answer.context) == [[*range(first), *range(12 + first, 20)]] * 6


def test_a_long_answer_equals_masking_all_but_the_protected_and_the_newest(model):
    bench, question, answer = Bench(model), said("tta", seed=1), [5, 6, 7, 8]
    press = protected(p.DecodingPress(p.StreamingLLMPress(n_sink=0), 1, target_size=25))
    [found] = bench.run([Request(PlannedContext(OPENING, press), question, given_answer=answer)])

    evictions = []
    for seen in range(67, 71):
        others = [at for at in range(seen) if at not in (*PROTECTED, 64, 65)]
        own = [*PROTECTED, 64, 65, *others[-3:]]
        evictions.append((seen, {index: [own] for index in range(3)}))
    ids = torch.cat([OPENING.tokens.ids, question.ids, torch.tensor(answer)])
    assert_equal_logits(found.logits, reference_logits(model, ids, evictions)[66:])


@pytest.mark.slow
@pytest.mark.parametrize("recompress", [True, False])
def test_a_chat_keeps_its_system_prompt_and_tools(model, recompress):
    pipe = tiny_pipeline(model, agent_tokenizer())
    press = p.KnormPress(budget=260) if recompress else p.H2OPress(budget=260)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tides?"}]
    chat = pipe.chat(messages, tools=[TIDE], press=ProtectedPress(press), recompress=recompress)
    for turn in range(3):
        chat.ask(f"And on day {turn}, at the old harbour?", max_new_tokens=3)
    text = pipe.tokenizer.apply_chat_template(messages[:1], tools=[TIDE], tokenize=False)
    count = len(pipe.tokenizer.encode(text, add_special_tokens=False))
    assert count < 260 < chat.context._context.length
    for head in heads(chat.context._context):
        assert len(head) == 260 and head[:count] == list(range(count))


@pytest.mark.slow
def test_a_sliding_window_leaves_protected_entries_and_frees_their_room():
    bench = Bench(tiny_model("gemma3_text", "sdpa", sliding_window=28))
    [context] = compressed(bench, protected(p.StreamingLLMPress(budget=22, n_sink=0)))
    whole, sliding = [*PROTECTED, 62, 63], [37, 38, 39, *range(45, 64)]
    assert {tuple(x) for x in heads(context)} == {tuple(whole), tuple(sliding)}


@pytest.mark.slow
def test_protected_keys_turn_with_the_others(model):
    bench, letters = Bench(model), "u" * 6 + "s" * 4 + "u" * 10
    press = ProtectedPress(p.KeyRerotationPress(p.StreamingLLMPress(budget=7, n_sink=0)))
    prompt = Prompt(said(letters))
    [context] = compressed(bench, press, prompt=prompt)
    left = prompt.tokens.cut(6, 10) + prompt.tokens.cut(17, 20)
    [closed_up] = compressed(bench, None, prompt=Prompt(left))
    torch.testing.assert_close(stored(context)[0].keys, stored(closed_up)[0].keys)


@pytest.mark.slow
def test_condense_holds_them_within_its_bytes(model):
    bench, press = Bench(model), p.CondensePress(0.4, effort="low", key_bits=6, value_bits=6)
    whole, context = compressed(bench, None, protected(press))
    assert 0.38 < context.cache_bytes / context.uncompressed_16_bit_bytes <= 0.4
    for ours, theirs in zip(stored(context).values(), stored(whole).values(), strict=True):
        own = torch.isin(ours.positions, torch.tensor(PROTECTED))
        exact = theirs.values[:, PROTECTED].flatten(0, 1)
        assert (ours.values[own] - exact).norm() < 0.05 * exact.norm()  # only rounded
        assert not ours.bias[own].any() and ours.bias.any()
    press.byte_fraction = 0.1
    with pytest.raises(ValueError, match="20 protected tokens and the codecs' tables take more"):
        compressed(bench, protected(press))


@pytest.mark.slow
def test_a_fit_reads_protected_entries_once_and_does_not_make_up_for_them(model):
    found = []

    class Measuring(kvcomp.Press):
        def compress(self, layer):
            return layer

        def finish(self, context):
            references, _ = measure(context, Chunk(0, 64, [torch.tensor([5, 6, 7])]))
            layer, own = context.layers[0], references[0]
            weights = (layer.logits(own.queries, layer.keys) - own.log_sums).exp()
            found.append((own, weights[..., PROTECTED].sum(3, keepdim=True)))

    compressed(Bench(model), Measuring(), protected(Measuring()))
    (plain, to_protected), (own, _) = found
    torch.testing.assert_close(own.outputs, plain.outputs)
    torch.testing.assert_close(own.shares, plain.shares - to_protected)


@pytest.mark.slow
def test_it_conforms():
    kvcomp.check_press(protected(p.AdaKVPress(p.SnapKVPress(0.5, window_size=4))))


@pytest.mark.parametrize("chunk_size", [None, 8])
def test_too_small_a_budget_is_refused_in_the_first_call_with_both_numbers(model, chunk_size):
    bench, fed = Bench(model), shapes_fed(model)
    press = protected(p.PrefillDecodingPress(SNAP, p.DecodingPress(SNAP, target_size=19)))
    with pytest.raises(ValueError, match=r"The 20 protected tokens .* budget of 19"):
        compressed(bench, press, chunk_size=chunk_size)
    assert len(fed) == 1


class EditsAPart(kvcomp.Press):
    def compress(self, layer):
        part = layer.section(50, 64)
        return part.edit(values=part.values * 2)


class WritesInPlace(kvcomp.Press):
    def compress(self, layer):
        layer.values.mul_(2)
        return layer


class TurnsByItself(Newest):
    def finish(self, context):
        for index, layer in context.layers.items():
            context.layers[index] = layer.edit(keys=-layer.keys)
        context.continue_at(BUDGET)


@pytest.mark.parametrize(
    "press, message",
    [
        (protected(EditsAPart()), "EditsAPart has evicted protected entries from 2 heads"),
        (protected(WritesInPlace()), "WritesInPlace writes to the keys or values in place"),
        (protected(TurnsByItself(budget=BUDGET)), "protected keys must turn with the others"),
    ],
)
def test_a_press_that_would_break_the_promise_is_stopped(model, press, message):
    with pytest.raises(kvcomp.UnsupportedError, match=message):
        compressed(Bench(model), press)


def test_protection_cannot_begin_after_another_press_has_evicted(model):
    pipe = tiny_pipeline(model)
    context = pipe.compress("The ferry leaves at noon.", system_prompt="Hush.", press=Newest(0.5))
    chat = pipe.chat(context, press=ProtectedPress(p.KnormPress(0.5)), recompress=True)
    with pytest.raises(kvcomp.UnsupportedError, match="found protected entries missing"):
        chat.ask("When?", max_new_tokens=1)


def test_a_press_beside_the_protection_is_refused(model):
    for press in (
        p.ComposedPress([protected(SNAP), p.KnormPress(0.5)]),
        p.PrefillDecodingPress(protected(SNAP), p.DecodingPress(p.KnormPress(), target_size=30)),
    ):
        with pytest.raises(kvcomp.UnsupportedError, match="Put ProtectedPress around"):
            tiny_pipeline(model).compress("The ferry leaves at noon.", press=press)


def test_what_cannot_work_is_refused_when_it_is_built():
    class Hooked(kvcomp.Press):
        def forward_hook(self, module, args, kwargs, output):
            return output

    with pytest.raises(TypeError, match="Hooked has a forward_hook"):
        ProtectedPress(Hooked())
    with pytest.raises(TypeError, match="protected already"):
        ProtectedPress(kvcomp.CodedPress(protected(SNAP)))
    with pytest.raises(ValueError, match="No role 'tools'"):
        ProtectedPress(SNAP, ["system", "tools"])
    with pytest.raises(ValueError, match="at least one role"):
        ProtectedPress(SNAP, [])
