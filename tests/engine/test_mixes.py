"""Every row of a batch equals that request alone, and equals the reference."""

import random
import string
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import LogitsProcessorList

import kvcomp
import presses as p
from kvcomp.attention.cpu import ragged as cpu_ragged
from kvcomp.attention.cpu import sdpa as cpu_sdpa
from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Request
from tests.support.engine import Bench, limit_tails, slow
from tests.support.reference import assert_equal_logits, attention_modules, reference_logits
from tests.support.runs import headwise
from tests.support.tiny import tiny_model


class Lottery(kvcomp.Press):
    """Evicts by a rule on positions alone, so that the test can work out what it holds."""

    def __init__(self, salt, share, interval=None):
        self.salt, self.share, self.interval = salt, share, interval

    def survives(self, layer, head, position, seen):
        return (position * 7919 + seen * 104729 + head * 31 + layer * 17 + self.salt) % 101 < (
            self.share - 20 * head
        )

    def compress(self, layer):
        heads = torch.arange(len(layer.keys), device=layer.keys.device)[:, None]
        return layer.keep(self.survives(layer.index, heads, layer.positions, layer.seen))

    @property
    def decodes(self):
        return self.interval is not None

    def due(self, progress):
        return progress.calls >= self.interval

    def while_decoding(self, layer):
        return self.compress(layer)

    def evictions(self, model, context, question, answer):
        """As the reference takes them. The question is one call, and then each token is."""
        calls = [context + question + step for step in range(answer)]
        moments = [context, *(calls[self.interval - 1 :: self.interval] if self.decodes else [])]

        family = model.config.model_type

        def kept(layer, seen):
            heads = {"gpt2": 4, "deepseek_v3": 1}.get(family, 2)
            if family == "gemma4_text":  # the layer whose cache this one reads, and its heads
                layer, heads = (0, 2) if layer in (0, 2) else (1, 1)
            return [
                [x for x in range(seen) if self.survives(layer, head, x, seen)]
                for head in range(heads)
            ]

        return [(seen, {i: kept(i, seen) for i in attention_modules(model)}) for seen in moments]


class Recorder:
    def __init__(self):
        self.by_length = {}

    def __call__(self, ids, scores):
        self.by_length[ids.shape[1]] = scores[0].clone()
        return scores

    def logits(self):
        return torch.stack([x for _, x in sorted(self.by_length.items())])


def text(chance, longest):
    return "".join(chance.choices(string.ascii_letters, k=chance.randint(1, longest)))


def lottery_mix(bench, chance):
    """Requests in any order. Some share a prefill, some a context, and some sample."""
    requests = []
    for _ in range(4):
        presses = [
            chance.choice([None, *(Lottery(salt, chance.randint(30, 95), x) for x in (None, 2, 5))])
            for salt in range(chance.randint(1, 4))
        ]
        for plan in bench.plans(text(chance, 60), presses):
            for _ in range(chance.randint(1, 2)):
                question, count = bench.question(text(chance, 12)), chance.randint(1, 14)
                if chance.random() < 0.2:
                    given = [chance.randrange(4, 260) for _ in range(count)]
                    requests.append(Request(plan, question, given_answer=given))
                    continue
                recorder = Recorder()
                options = {"logits_processor": LogitsProcessorList([recorder])}
                decoding = bench.decoding(count, do_sample=chance.random() < 0.3, **options)
                requests.append(Request(plan, question, decoding, seed=len(requests), tag=recorder))
    if chance.random() < 0.5:
        chance.shuffle(requests)
    return requests


def compared_with_reference(model, request, answer):
    """Our logits and the reference's."""
    actual = answer.logits if request.tag is None else request.tag.logits()
    context, press = request.context.prompt.tokens.ids, request.context.press
    fed = torch.tensor(answer.ids[: len(actual) - 1], dtype=torch.long)
    ids = torch.cat([context, request.question.ids, fed]).to(model.device)
    sizes = len(context), len(request.question), len(actual) - 1
    evictions = press.evictions(model, *sizes) if press else []
    return actual, reference_logits(model, ids, evictions)[-len(actual) :]


def random_caps(chance):
    limit = chance.choice([None, 1, 150_000])
    return {"max_rows": chance.choice([None, 2, 5]), "memory_limit_bytes": limit}


@pytest.mark.parametrize(
    "family, path, seed",
    [
        ("llama", "sdpa", 1),
        ("llama", "masked", 6),
        *slow(*(("llama", "sdpa", seed) for seed in (0, 2, 3, 4, 5))),
        *slow(("llama", "eager", 6), ("llama", "eager", 7), ("llama", "masked", 7)),
        ("gemma3_text", "sdpa", 8),
        ("gpt_oss", "eager", 9),
        ("gpt2", "sdpa", 10),
        ("qwen3_5_text", "sdpa", 11),
        ("gemma4_text", "sdpa", 13),
        ("llama4_text", "sdpa", 14),
        ("deepseek_v3", "sdpa", 16),
    ],
)
def test_every_row_equals_the_reference(family, path, seed, monkeypatch):
    chance, model = random.Random(seed), tiny_model(family, "eager" if path == "eager" else "sdpa")
    if path == "masked":
        for kernel in (cpu_ragged, cpu_sdpa):
            monkeypatch.setattr(kernel, "handles", lambda inputs: False)
    limit_tails(monkeypatch, [256, 24, 6][seed % 3])  # short tails become segments on the way
    bench = Bench(model)
    requests = lottery_mix(bench, chance)
    caps = random_caps(chance) if seed % 2 else {}
    for request, answer in zip(requests, bench.run(requests, **caps), strict=True):
        assert_equal_logits(*compared_with_reference(model, request, answer))


@pytest.mark.parametrize("seed", [0, *slow([1])])
def test_two_threads_of_the_kernel_and_two_of_python(seed):
    model = tiny_model(attention="sdpa")
    benches = [Bench(model), Bench(model)]
    mixes = [lottery_mix(x, random.Random(f"{seed} {i}")) for i, x in enumerate(benches)]
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(Bench.run, benches, mixes))
    finally:
        torch.set_num_threads(1)
    for requests, own in zip(mixes, answers, strict=True):
        for request, answer in zip(requests, own, strict=True):
            assert_equal_logits(*compared_with_reference(model, request, answer))


PRESSES = [
    None,
    headwise(),
    p.SnapKVPress(0.5, window_size=4),
    p.RandomPress(0.5),  # which draws from torch's own generator
    p.KeyRerotationPress(p.StreamingLLMPress(0.5)),
    p.ThinKPress(0.5),
    p.KVzipPress(0.5),
    p.RKVPress(12, window_size=4, compression_interval=3),
    p.DecodingPress(p.SnapKVPress(window_size=6), 4, 10),
    p.DecodingPress(p.RandomPress(), 2, 10),
    p.CAMPress(p.KeyDiffPress(), 3, 10),
    p.DMSPress(p.KeyDiffPress(), -0.3, 4, decoding=True),
]


@pytest.mark.parametrize("seed", [0, 3, *slow([1], [2])])
@pytest.mark.slow
def test_every_row_equals_that_request_alone(seed, monkeypatch):
    chance, bench = random.Random(seed), Bench(tiny_model(attention="sdpa"))
    limit_tails(monkeypatch, [256, 16][seed % 2])
    decodings = [bench.decoding(9), bench.decoding(4), bench.decoding(12, do_sample=True, top_k=30)]
    requests = [
        Request(plan, bench.question(text(chance, 9)), chance.choice(decodings), seed=number)
        for number in range(4)
        for plan in bench.plans(text(chance, 50), chance.sample(PRESSES, 5), seed=number)
    ]
    chance.shuffle(requests)
    answers = bench.run(requests, **(random_caps(chance) if seed > 1 else {}))
    for request, answer in zip(requests, answers, strict=True):
        plan = request.context
        own = PlannedContext(plan.prompt, plan.press, template=plan.template, seed=plan.seed)
        [alone] = bench.run([Request(own, request.question, request.decoding, seed=request.seed)])
        measured = ("ids", "stop_reason", "peak_cache_bytes", "mean_cache_bytes")
        assert [getattr(answer, x) for x in measured] == [getattr(alone, x) for x in measured]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family, backend, seed",
    [
        *(("llama", None, seed) for seed in range(3)),
        ("gemma3_text", None, 3),
        ("gpt_oss", "flash_attention_2", 4),
        ("llama", "sdpa", 5),
    ],
)
def test_on_a_gpu_rows_are_as_close_as_the_stock_model_is(family, backend, seed, monkeypatch):
    limit_tails(monkeypatch, [256, 24, 6][seed % 3])
    model = tiny_model(family, "eager" if backend else "sdpa").to("cuda", torch.float16)
    bench, ids = Bench(model, backend=backend), torch.arange(4, 260, device="cuda")
    with torch.no_grad():
        stock_error = (model(ids[None]).logits[0] - reference_logits(model, ids)).abs().max()
    requests = lottery_mix(bench, random.Random(seed))
    for request, answer in zip(requests, bench.run(requests, max_rows=7), strict=True):
        actual, expected = compared_with_reference(model, request, answer)
        assert (actual - expected).abs().max() < 2 * stock_error


@pytest.mark.gpu
def test_on_a_gpu_in_float32_rows_equal_the_reference():
    model = tiny_model(attention="sdpa").cuda()
    bench = Bench(model)
    requests = lottery_mix(bench, random.Random(0))
    for request, answer in zip(requests, bench.run(requests, max_rows=7), strict=True):
        assert_equal_logits(*compared_with_reference(model, request, answer))
