from dataclasses import dataclass, replace

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.attention.cpu import ragged as cpu_ragged
from kvcomp.attention.cpu import sdpa as cpu_sdpa
from kvcomp.engine.request import Request
from tests.support.engine import Bench, shapes_fed, slow
from tests.support.runs import headwise
from tests.support.tiny import tiny_model, tiny_pipeline

CONTEXT = "The quick brown fox jumps over the lazy dog, twice."
QUESTIONS = ["Who?", "What of the dog?"]
SHORT = {"max_new_tokens": 5}


class Replacing(kvcomp.Press):
    def compress(self, layer):
        return replace(layer, values=2 * layer.values).keep(layer.positions % 2 == 0)


class WritingToItsCopy(kvcomp.Press):
    def compress(self, layer):
        kept = layer.keep(layer.positions % 2 == 0)
        kept.values.mul_(2)
        return kept


PRESSES = [
    None,
    p.KnormPress(0.25),
    p.PerLayerCompressionPress(p.KnormPress(), [0.5, 1, 0.2]),
    headwise(0.5),
    p.CompactorPress(0.25, seed=0),
    p.CompactorPress(0.75, seed=0),
    p.KVzipPress(0.3),
    p.KVzipPress(0.8),
    p.ComposedPress([p.KnormPress(0.3), p.KVzipPress(0.3)]),
    p.CAKEPress(window_size=4, compression_ratio=0.5),
    p.KeyRerotationPress(p.KnormPress(0.5)),
    p.MergingPress(p.KnormPress(0.5)),
    p.ThinKPress(0.5),
    p.CAKEPress(window_size=4, cascading=True, compression_ratio=0.5),
    p.RKVPress(12, window_size=4, compression_interval=2),
    Replacing(),
    WritingToItsCopy(),
    p.DMSPress(p.KeyDiffPress(), -0.3, 4),
]


@pytest.mark.parametrize(
    "family, path",
    [
        ("llama", "sdpa"),
        ("gemma3_text", "sdpa"),
        *slow(("llama", "eager"), ("llama", "padded"), ("qwen3_5_text", "sdpa")),
    ],
)
def test_each_cell_equals_running_it_alone(family, path, monkeypatch):
    if path == "padded":
        for kernel in (cpu_ragged, cpu_sdpa):
            monkeypatch.setattr(kernel, "handles", lambda inputs: False)
    pipe = tiny_pipeline(tiny_model(family, "eager" if path == "eager" else "sdpa"))
    presses = [x for x in PRESSES if family != "qwen3_5_text" or x is not PRESSES[2]]
    bench = Bench(pipe.model)
    answers = bench.ask(bench.plans(CONTEXT, presses), QUESTIONS, 5)
    for press, own in zip(presses, answers, strict=True):
        alone = pipe.compress(CONTEXT, press=press)
        assert list(map(bench.text, own)) == pipe(alone, questions=QUESTIONS, **SHORT)["answers"], (
            press
        )
        assert (own[0].context.kept_fraction, own[0].context.cache_bytes) == (
            alone.kept_fraction,
            alone.cache_bytes,
        ), press


@dataclass
class Counted(kvcomp.ScorerPress):
    channel: int = 0
    reads_ratio: bool = False

    def score(self, layer):
        SCORED.append(self.channel)
        return layer.keys[..., self.channel] * (
            self.compression_ratio - 0.4 if self.reads_ratio else 1
        )


SCORED = []


def test_one_prefill_one_score_per_scorer_and_one_batch(pipe):
    ratios, fed = [0.25, 0.5, 0.75], shapes_fed(pipe.model)
    bench = Bench(pipe.model)
    kinds = [
        Counted,
        lambda r: p.AdaKVPress(Counted(r)),
        lambda r: Counted(r, 1),
        lambda r: Counted(r, 2, True),
    ]
    SCORED.clear()
    cells = bench.compress(CONTEXT, [kind(ratio) for kind in kinds for ratio in ratios])
    assert [SCORED.count(channel) for channel in range(3)] == [3, 3, 9]  # in 3 layers
    answers = [x.ids for [x] in bench.ask(cells, ["?"], 2)]
    assert fed == [(1, 57), (12, 14), (12, 1)]
    fed.clear()
    assert [x.ids for [x] in bench.ask(cells, ["?"], 2, memory_limit_bytes=1)] == answers
    assert {rows for rows, _ in fed} == {1}


def test_cells_are_masks_over_one_cache_only_where_copies_would_be_larger(model):
    def buffers(*ratios):
        contexts = Bench(model).compress(CONTEXT, [p.KeyDiffPress(ratio) for ratio in ratios])
        return {x.keys.data_ptr(): len(x.keys) for own in contexts for x in own.stack.layers[0]}

    assert list(buffers(0.25, 0.5).values()) == [2 * 57]
    assert list(buffers(0.75, 0.5).values()) == [2 * 14, 2 * 28]


def test_kvzip_replays_once_for_all_ratios(model):
    fed = shapes_fed(model)
    Bench(model).compress(CONTEXT, [p.KVzipPress(ratio) for ratio in (0.2, 0.5, 0.8)])
    assert len(fed) == 2


class Broken(p.KnormPress):
    def score(self, layer):
        raise KeyError("broken")


class Unfit(p.KnormPress):
    def prepare(self, model):
        raise ValueError("unfit")


class Hungry(p.KnormPress):
    def score(self, layer):
        raise MemoryError


class Scribbling(kvcomp.Press):
    def compress(self, layer):
        layer.values.mul_(2)
        return layer


class ScribblingOnQueries(kvcomp.Press):
    def compress(self, layer):
        layer.queries.neg_()
        return layer


class ScribblingAtTheEnd(kvcomp.Press):
    def compress(self, layer):
        return layer

    def finish(self, context):
        context.layers[0].values.mul_(5)


def test_a_failing_press_stops_no_other_and_costs_no_prefill(pipe):
    expected = pipe(CONTEXT, question="?", press=headwise(), **SHORT)["answer"]
    bench, fed = Bench(pipe.model, keep_going=True), shapes_fed(pipe.model)
    plans = bench.plans(CONTEXT, [Broken(0.5), Unfit(0.5), headwise()])
    [broken], [unfit], [answer] = bench.ask(plans, ["?"], 5)
    assert (broken.message, unfit.message) == ("KeyError: 'broken'", "ValueError: unfit")
    assert bench.text(answer) == expected
    assert fed.count((1, 57)) == 1


@pytest.mark.parametrize(
    "other, logged",
    [
        (Hungry(0.5), "run alone"),
        (Scribbling(), "in place"),
        (ScribblingOnQueries(), "in place"),
        (ScribblingAtTheEnd(), "in place"),
    ],
)
@torch.inference_mode()
def test_a_shared_prefill_that_fails_is_logged_and_made_apart(pipe, other, logged, fallbacks):
    expected = pipe(CONTEXT, question="?", press=headwise(), **SHORT)["answer"]
    bench = Bench(pipe.model, keep_going=True)
    [first], [answer] = bench.ask(bench.plans(CONTEXT, [other, headwise()]), ["?"], 5)
    assert bench.text(answer) == expected
    assert logged in fallbacks[0]
    assert getattr(first, "out_of_memory", False) == isinstance(other, Hungry)


@pytest.mark.parametrize("press", [headwise(), p.DecodingPress(p.KnormPress(), 2, 20)])
def test_logits_give_back_the_cells_own_answer(pipe, press):
    bench = Bench(pipe.model)
    cell = bench.compress(CONTEXT, [press, None])[0]
    [[answer]] = bench.ask([cell], ["Who?"], 5)
    assert bench.text(answer) == pipe(CONTEXT, question="Who?", press=press, **SHORT)["answer"]
    assert bench.text(answer) != pipe(CONTEXT, question="Who?", **SHORT)["answer"]
    [along] = bench.run([Request(cell, bench.question("Who?"), given_answer=answer.ids)])
    assert along.logits.argmax(-1)[:-1].tolist() == answer.ids


def test_a_given_turn_equals_the_templates_history(pipe):
    bench = Bench(pipe.model)
    closing = bench.builder.next_turn(bench.prompt(CONTEXT))
    turn = replace(closing, tokens=bench.question("Who?", "A fox.") + closing.tokens)
    context = bench.engine.extend(bench.compress(CONTEXT, [None])[0], turn)
    turns = zip(["user", "assistant", "user"], [CONTEXT + "Who?", "A fox.", "And?"], strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    ids = torch.tensor(
        [pipe.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]]
    )
    question = bench.builder.question("And?", "", context.prompt, "The question")
    [along] = bench.run([Request(context, question, given_answer=[])])
    torch.testing.assert_close(along.logits, pipe.model(ids).logits[0, -1:], atol=1e-4, rtol=0)


def test_a_plan_tells_of_its_compression_before_the_shared_call_ends(model):
    class Finishing(kvcomp.Press):
        cascades = True

        def compress(self, layer):
            return layer

        def finish(self, context):
            events.append("finish" if context.complete else "cascade")

    bench, events = Bench(model), []
    plans = bench.plans("The ferry leaves.", [Finishing(), Finishing(), p.KnormPress(0.5)])
    for number, plan in enumerate(plans):
        plan.on_compressed = lambda number=number: events.append(number)
    bench.run(map(Request, plans))
    assert events[events.index("finish") - 1 :] == ["cascade", "finish", 0, "finish", 1, 0, 1, 2]
    assert set(events[: events.index("finish")]) == {"cascade"}


def test_finish_gets_the_views_that_its_replays_were_planned_on(model):
    class Replaying(kvcomp.Press):
        in_bulk = True

        def compress(self, layer):
            return layer

        def planned_replays(self, context):
            shown.append(context.layers[0])
            return [context.token_ids[:3], context.token_ids[3:6]]

        def finish(self, context):
            shown.append(context.layers[0])
            context.replay(context.token_ids[3:6], lambda layer: None)

    bench, shown, shapes = Bench(model), [], shapes_fed(model)
    bench.compress("The ferry leaves.", [Replaying()])
    assert shown[0] is shown[1] and shapes[1:] == [(2, 3)]
