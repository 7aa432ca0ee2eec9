"""The model and the inputs behind the stored files, and what is observed of each file.

Recorded values depend on all of this, so add to it but change nothing.
"""

import json
import string

import torch

import kvcomp
import presses
from tests.support.runs import ask
from tests.support.tiny import tiny_model, tiny_pipeline, tiny_tokenizer

CONTEXT = "The quick brown fox jumps over the lazy dog. "
QUESTIONS = [" Who jumps?", " Over what?"]
_HEADWISE = presses.AdaKVPress(presses.KeyDiffPress(0.6), alpha_safeguard=0.1)


class _EveryCoding(kvcomp.Press):
    """The stored codes pin the bit planes, the rotation and the levels of every width."""

    edits = True

    def compress(self, layer):
        layer, balance = _HEADWISE.compress(layer), torch.linspace(0.5, 2, 32).view(2, 16)
        codecs = [kvcomp.RotatedCodec(bits, balance=balance) for bits in range(2, 9)]
        codecs += [kvcomp.MinMaxCodec(3), kvcomp.RotatedCodec(4, center=False), kvcomp.HalfCodec()]
        kinds = (layer.positions >= 0).cumsum(1) % (len(codecs) + 1)
        for kind, codec in enumerate(codecs):
            layer = layer.encode(codec, codecs[-1 - kind], where=kinds == kind)
        return layer.edit(bias=(layer.positions % 5 / 4).half())


class _WithOutliers(kvcomp.Press):
    """Under `bits`, the stored codes then have a mean and a balance."""

    edits = True

    def compress(self, layer):
        is_first = torch.arange(16) == 0
        return layer.edit(layer.keys + 200 * is_first, layer.values * (1 + 255 * is_first))


CONTEXTS = {
    "plain": {"press": _HEADWISE},
    "narrow_4_bits": {
        "press": presses.ComposedPress([_HEADWISE, presses.ThinKPress(0.5)]),
        "bits": 4,
    },
    "every_coding": {"press": _EveryCoding()},
    "system_prompt": {"press": _HEADWISE, "system_prompt": "Be brief."},
    "balanced_4_bits": {"press": _WithOutliers(), "bits": 4},
    "selected": {
        "press": presses.ComposedPress(
            [_HEADWISE, presses.QuestPress(budget=12, page_size=4, dense_layers=0)]
        )
    },
}
CALIBRATIONS = {
    "qfilter": lambda **x: presses.QFilterPress(0.5, **x),
    "expected_attention_stats": lambda **x: presses.ExpectedAttentionStatsPress(0.5, **x),
    "duo_attention": lambda **x: presses.DuoAttentionPress(0.5, sink_size=2, recent_size=6, **x),
    "lukv": lambda **x: presses.LUKVPress(presses.KeyDiffPress(), compression_ratio=0.5, **x),
    "kvzap": lambda **x: presses.KVzapPress(0.5, model_type="linear", **x),
    "fast_kvzip": lambda **x: presses.FastKVzipPress(0.5, **x),
}
SWEEP = [
    "model.name=counting-model",
    "model.device=cpu",
    "benchmark=file",
    "benchmark.path=questions.jsonl",
    "benchmark.max_new_tokens=4",
    "benchmark.metric=exact_match",
    "fidelity=true",
    "out=results",
]


def counting_model():
    """Weights from integer arithmetic, which no release of torch or transformers changes."""
    model = tiny_model(num_hidden_layers=1)
    for name, weight in model.named_parameters():
        steps = torch.arange(weight.numel()) + len(name)
        weight.data = ((steps * steps * 7919 % 509 - 254) / 512).view_as(weight)
    return model


def counting_pipeline():
    return tiny_pipeline(counting_model())


def save_counting_model(folder):
    counting_model().save_pretrained(folder / "counting-model")
    tiny_tokenizer().save_pretrained(folder / "counting-model")


def kept_tokens(context):
    """For each layer and KV head, a 1 for each token that it holds and a 0 for the others."""
    return [
        ["".join(str(int(kept)) for kept in head) for head in context.kept_mask(layer)]
        for layer in context.layers
    ]


def press_to_pass_again(name):
    """A file does not hold its selector."""
    press = CONTEXTS[name]["press"]
    return None if press.query_selector is None else press


def observe_context(pipe, context, press=None):
    return {
        "num_tokens": context.num_tokens,
        "truncated_tokens": context.truncated_tokens,
        "kept_fraction": context.kept_fraction,
        "kept": kept_tokens(context),
        "answers": pipe(context, questions=QUESTIONS, max_new_tokens=8, press=press)["answers"],
    }


def logits_after(pipe, context, press=None):
    return ask(pipe.model, context.to_cache(pipe.model, press), torch.tensor([[40, 77, 150, 9]]))


def observe_calibration(pipe, name, path):
    """No token occurs twice in this text, so that rounding has no tie to decide."""
    press = CALIBRATIONS[name](weights=str(path))
    return kept_tokens(pipe.compress(string.ascii_letters, press=press, use_chat_template=False))


def observe_results(folder):
    results = kvcomp.load_results(folder)
    return {
        "rows": as_rows(results),
        "summary": as_rows(kvcomp.summarize(results)),
        "fidelity_by_task": as_rows(kvcomp.summarize(results, "kl_divergence", by="task")),
        "comparison": as_rows(kvcomp.compare(results)),
    }


def as_rows(frame):
    """As JSON holds them, with None for NaN."""
    return json.loads(frame.to_json(orient="records", double_precision=12))
