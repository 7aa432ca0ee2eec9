from dataclasses import dataclass

import pytest
import torch

import kvcomp
import presses as p
from kvcomp.attention import cpu
from kvcomp.pipeline.cells import add_turn, answer_cells, answer_logits, compress_cells
from tests.support.runs import headwise
from tests.support.tiny import tiny_model, tiny_pipeline

CONTEXT = "The quick brown fox jumps over the lazy dog, twice."
QUESTIONS = ["Who?", "What of the dog?"]
SHORT = {"max_new_tokens": 5}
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
    p.DMSPress(p.KeyDiffPress(), -0.3, 4),
]


def shapes_fed(pipe):
    shapes = []
    pipe.model.get_input_embeddings().register_forward_hook(
        lambda m, x, _: shapes.append(tuple(x[0].shape))
    )
    return shapes


@pytest.mark.parametrize(
    "family, path",
    [
        ("llama", "eager"),
        ("llama", "sdpa"),
        ("llama", "padded"),
        ("gemma3_text", "sdpa"),
        ("qwen3_5_text", "sdpa"),
    ],
)
def test_each_cell_equals_running_it_alone(family, path, monkeypatch):
    if path == "padded":
        monkeypatch.setattr(cpu, "handles", lambda problem: False)
    pipe = tiny_pipeline(tiny_model(family, "eager" if path == "eager" else "sdpa"))
    presses = [x for x in PRESSES if family != "qwen3_5_text" or x is not PRESSES[2]]
    answers = answer_cells(pipe, compress_cells(pipe, CONTEXT, presses), QUESTIONS, **SHORT)
    for press, own in zip(presses, answers, strict=True):
        alone = pipe.compress(CONTEXT, press=press)
        assert [x.text for x in own] == pipe(alone, questions=QUESTIONS, **SHORT)["answers"], press
        assert (own[0].kept_fraction, own[0].cache_bytes) == (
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
    ratios, fed = [0.25, 0.5, 0.75], shapes_fed(pipe)
    kinds = [
        Counted,
        lambda r: p.AdaKVPress(Counted(r)),
        lambda r: Counted(r, 1),
        lambda r: Counted(r, 2, True),
    ]
    SCORED.clear()
    cells = compress_cells(pipe, CONTEXT, [kind(ratio) for kind in kinds for ratio in ratios])
    assert [SCORED.count(channel) for channel in range(3)] == [3, 3, 9]  # in 3 layers
    answers = answer_cells(pipe, cells, ["?"], max_new_tokens=2)
    assert fed == [(1, 57), (12, 14), (12, 1)]
    fed.clear()
    assert answer_cells(pipe, cells, ["?"], memory_limit=1, max_new_tokens=2) == answers
    assert {rows for rows, _ in fed} == {1}


def test_kvzip_replays_once_for_all_ratios(pipe):
    fed = shapes_fed(pipe)
    compress_cells(pipe, CONTEXT, [p.KVzipPress(ratio) for ratio in (0.2, 0.5, 0.8)])
    assert len(fed) == 2


def test_a_failing_press_stops_no_other(pipe):
    class Broken(p.KnormPress):
        def score(self, layer):
            raise MemoryError

    class Scribbling(kvcomp.Press):
        def compress(self, layer):
            layer.values.mul_(2)
            return layer

    expected = pipe(CONTEXT, question="?", press=headwise(), **SHORT)["answer"]
    for others in ([Broken(0.5), p.FinchPress(0.5)], [Scribbling()]):
        *first, cell = compress_cells(pipe, CONTEXT, [*others, headwise()])
        assert answer_cells(pipe, [cell], ["?"], **SHORT)[0][0].text == expected
        assert len(first) == 1 or [type(x) for x in first] == [MemoryError, ValueError]


@pytest.mark.parametrize("template", [True, False])
def test_query_aware_cells(pipe, template):
    presses, settings = (
        [p.FinchPress(0.5), p.SnapKVPress(0.5, window_size=4), None],
        {"use_chat_template": template},
    )
    cells = compress_cells(pipe, CONTEXT, presses, seen_question="Who is it?", **settings)
    answers = [own[0].text for own in answer_cells(pipe, cells, [""], **settings, **SHORT)]
    settings |= {"question": "Who is it?", **SHORT}
    assert answers == [
        pipe(CONTEXT, press=x, query_aware=True, **settings)["answer"] for x in presses
    ]
    assert answers[2] == pipe(CONTEXT, **settings)["answer"]


@pytest.mark.parametrize("press", [headwise(), p.DecodingPress(p.KnormPress(), 2, 20)])
def test_logits_give_back_the_cells_own_answer(pipe, press):
    cell = compress_cells(pipe, CONTEXT, [press, None])[0]
    [[answer]] = answer_cells(pipe, [cell], ["Who?"], **SHORT)
    assert answer.text == pipe(CONTEXT, question="Who?", press=press, **SHORT)["answer"]
    assert answer.kept_fraction < 0.5
    assert answer_logits(pipe, cell, "Who?", answer.ids).argmax(-1)[:-1].tolist() == answer.ids


def test_a_given_turn_equals_the_templates_history(pipe):
    cell = add_turn(pipe, compress_cells(pipe, CONTEXT, [None])[0], "Who?", "A fox.")
    turns = zip(["user", "assistant", "user"], [CONTEXT + "Who?", "A fox.", "And?"], strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    ids = torch.tensor(
        [pipe.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]]
    )
    torch.testing.assert_close(
        answer_logits(pipe, cell, "And?", []), pipe.model(ids).logits[0, -1:], atol=1e-4, rtol=0
    )
