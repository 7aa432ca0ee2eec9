"""The ways in which a user reaches kvcomp. Each runs some texts, and yields what it got."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LlamaModel, LogitsProcessorList

import kvcomp
from experiments.model_census.configs import PAD
from experiments.model_census.inputs import LONG, SHORT, TEXTS, Text, ids_of, tokenizer
from experiments.model_census.reference import Mismatch

# transformers has renamed the argument, and a model ignores the name that it does not know.
_CACHE = (
    "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
)


@dataclass(frozen=True)
class Logits:
    """`[tokens, vocabulary]`, for a text's tokens from `start` on."""

    text: Text
    start: int
    values: Tensor

    def distance(self, reference: Tensor) -> float:
        expected = reference[self.start : self.start + len(self.values)]
        return float((self.values - expected).abs().max())


@dataclass(frozen=True)
class Likelihood:
    """The summed log-probability of a text's answer."""

    text: Text
    total: float

    def distance(self, reference: Tensor) -> float:
        """For one token, on average."""
        answer = torch.tensor(ids_of(self.text.answer))
        expected = reference[-len(answer) - 1 : -1].log_softmax(1).gather(1, answer[:, None])
        return abs(self.total - float(expected.sum())) / len(answer)


# Opens the `with` block around a call of the model. It is told whether the call feeds the context.
Block = Callable[[bool], AbstractContextManager[Any]]


def one_row(model: Any, block: Block) -> Iterator[Logits]:
    """The context, then the question in one call, then the answer a token at a time."""
    text, cache, logits = TEXTS[0], DynamicCache(config=model.config), []
    for piece in (text.context, text.question, *text.answer):
        with block(piece == text.context):
            logits.append(_call(model, cache, torch.tensor([ids_of(piece)])))
    yield Logits(text, len(ids_of(text.context)) - 1, _from_the_contexts_end(logits)[0])


def padded_batch(model: Any, block: Block) -> Iterator[Logits]:
    """Two contexts with padding on the left, then three tokens in one call, then one more."""
    texts, cache, logits = TEXTS[:2], DynamicCache(config=model.config), []
    ids = _left_padded([text.context + text.question[:4] for text in texts])
    real = ids != PAD
    for start, stop in pairwise((0, len(LONG), len(LONG) + 3, len(LONG) + 4)):
        with block(start == 0):
            mask = real[:, :stop].long()
            logits.append(_call(model, cache, ids[:, start:stop], attention_mask=mask))
    for text, tokens, own in zip(texts, real, _from_the_contexts_end(logits), strict=True):
        yield Logits(text, int(tokens.sum()) - len(own), own)


def stock_generate(model: Any, block: Block) -> Iterator[Logits]:
    """`model.generate` goes on from a cache that holds the context."""
    text, cache = TEXTS[1], DynamicCache(config=model.config)
    with block(True):
        _call(model, cache, torch.tensor([ids_of(text.context)]))
    ids, dictation = torch.tensor([ids_of(text.context + text.question)]), Dictation([text])
    with block(False):
        model.generate(ids, do_sample=False, **{_CACHE: cache}, **dictation.arguments())
    yield from dictation.results()


def pipeline_answers(model: Any, press: kvcomp.Press | None) -> Iterator[Logits]:
    """The engine writes answers on both contexts together, a token at each step."""
    texts, dictation = TEXTS[:2], Dictation(TEXTS[:2])
    items = [{"context": text.context, "question": text.question} for text in texts]
    _pipeline(model)(items, press=press, batch_size=len(items), **dictation.arguments())
    yield from dictation.results()


def pipeline_likelihoods(model: Any, press: kvcomp.Press | None) -> Iterator[Likelihood]:
    """The engine compresses both contexts together, and then scores all questions together."""
    pipe = _pipeline(model)
    contexts = dict(zip((LONG, SHORT), pipe.compress([LONG, SHORT], press=press), strict=True))
    items = [
        {"context": contexts[x.context], "question": x.question, "continuations": [x.answer]}
        for x in TEXTS
    ]
    for text, [total] in zip(TEXTS, pipe.log_likelihood(items), strict=True):
        yield Likelihood(text, total)


ADAPTER_ROUTES = {"one row": one_row, "padded batch": padded_batch, "generate": stock_generate}
ENGINE_ROUTES: dict[str, Callable[..., Iterator[Logits | Likelihood]]] = {
    "pipeline": pipeline_answers,
    "likelihoods": pipeline_likelihoods,
}


class Dictation:
    """A logits processor that notes the model's logits, and makes it write the texts' answers."""

    def __init__(self, texts: Sequence[Text]) -> None:
        self._logits: dict[Text, list[Tensor]] = {text: [] for text in texts}

    def arguments(self) -> dict[str, Any]:
        [length] = {len(text.answer) for text in self._logits}
        return {"logits_processor": LogitsProcessorList([self]), "max_new_tokens": length}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        so_far = bytes(input_ids[0].tolist()).decode()
        [text] = (text for text in self._logits if so_far.startswith(text.context))
        token = ord(text.answer[len(self._logits[text])])
        self._logits[text].append(scores[0].clone())
        return torch.where(torch.arange(scores.shape[1]) == token, 0.0, -torch.inf)[None]

    def results(self) -> Iterator[Logits]:
        for text, logits in self._logits.items():
            if len(logits) != len(text.answer):
                raise Mismatch(f"it wrote {len(logits)} tokens of {len(text.answer)}")
            yield Logits(text, len(text.context + text.question) - 1, torch.stack(logits))


def _call(model: Any, cache: Any, ids: Tensor, **inputs: Any) -> Tensor:
    return model(ids, **{_CACHE: cache}, **inputs).logits


def _from_the_contexts_end(calls: Sequence[Tensor]) -> Tensor:
    """Of the call that is compressed, only the last token's logits can be read."""
    return torch.cat([calls[0][:, -1:], *calls[1:]], 1)


def _left_padded(texts: Sequence[str]) -> Tensor:
    width = max(map(len, texts))
    return torch.tensor([[PAD] * (width - len(text)) + ids_of(text) for text in texts])


def _pipeline(model: Any) -> Any:
    return kvcomp.KVPressPipeline(model=model, tokenizer=tokenizer(), device="cpu")
