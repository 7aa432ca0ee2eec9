"""Short ways to send text to the engine."""

import pytest

from kvcomp import Press
from kvcomp.cache import aging
from kvcomp.engine import decode, rows
from kvcomp.engine.context import PlannedContext
from kvcomp.engine.engine import Engine
from kvcomp.engine.request import Request
from kvcomp.engine.sampling import Decoding
from kvcomp.model.chat import ChatTemplate
from kvcomp.model.parts import ModelParts
from kvcomp.prompt.builder import PromptBuilder
from kvcomp.prompt.encoder import TextEncoder
from tests.support.tiny import tiny_tokenizer


class Bench:
    def __init__(self, model, tokenizer=None, **options):
        self.tokenizer, self.parts = tokenizer or tiny_tokenizer(), ModelParts.of(model)
        self.template = ChatTemplate(self.tokenizer)
        self.builder = PromptBuilder(self.parts, self.template, TextEncoder(self.tokenizer), True)
        self.engine = Engine(self.parts, **options)

    def prompt(self, text):
        return self.builder.context(text, None, "The context")

    def question(self, text, answer_prefix=""):
        return self.builder.question(text, answer_prefix, self.prompt(""), "The question")

    def decoding(self, max_new_tokens, **options):
        return Decoding(self.parts, self.tokenizer, max_new_tokens, options)

    def plans(self, text, presses, **options):
        """They share a prompt, and so a prefill."""
        prompt = self.prompt(text)
        return [PlannedContext(prompt, x, template=self.template, **options) for x in presses]

    def compress(self, text, presses, **options):
        return self.engine.compress(self.prompt(text), presses, template=self.template, **options)

    def run(self, requests, **caps):
        """The answers, in the order of the requests."""
        requests = list(requests)
        ended = list(self.engine.generate(requests, **caps))
        assert len(ended) == len(requests)
        return [dict(ended)[request] for request in requests]

    def ask(self, contexts, questions, max_new_tokens, **caps):
        """`[context][question]`."""
        decoding = self.decoding(max_new_tokens)
        asked = [Request(x, self.question(q), decoding) for x in contexts for q in questions]
        answers = iter(self.run(asked, **caps))
        return [[next(answers) for _ in questions] for _ in contexts]

    def text(self, answer):
        return self.builder.encoder.decode(answer.ids)


def limit_tails(monkeypatch, limit):
    for module in (rows, aging, decode):
        monkeypatch.setattr(module, "TAIL_LIMIT", limit)


def shapes_fed(model):
    """`(rows, tokens)` of each forward call from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, __: shapes.append(tuple(args[0].shape))
    )
    return shapes


def slow(*cases):
    """Rows of a `parametrize` that only `make slow` runs."""
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


class FragileLater(Press):
    decodes = True

    def compress(self, layer):
        return layer

    def due(self, progress):
        return progress.calls == 2

    def while_decoding(self, layer):
        raise KeyError("fragile")
