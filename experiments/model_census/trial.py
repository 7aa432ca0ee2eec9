"""Each route through kvcomp, beside what it must equal."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from torch import Tensor

import kvcomp
from experiments.model_census.build import eager_twin
from experiments.model_census.inputs import TEXTS, HeadwisePress, Text
from experiments.model_census.reference import masked_logits, stock_logits
from experiments.model_census.routes import ADAPTER_ROUTES, ENGINE_ROUTES, Likelihood, Logits

TOLERANCE = 1e-4
LEAST_EFFECT = 100 * TOLERANCE  # of the press on the reference, or a wrong mask might pass


class Unfit(Exception):
    """The tiny stock model could not tell a right result from a wrong one."""


class Trial:
    def __init__(self, model: Any) -> None:
        self._model, self._eager, self._press = model, eager_twin(model), HeadwisePress()
        self._stock = {text: stock_logits(self._eager, text.ids) for text in TEXTS}
        self._masked: dict[Text, Tensor] = {}
        self.effect = float("inf")  # the least that the press has moved a text's reference

    def comparisons(self) -> dict[str, Iterator[float]]:
        """By name. Each runs when it is read, and yields its distances from the right values."""
        model, press, found = self._model, self._press, {}
        for name, calls in ADAPTER_ROUTES.items():
            results = calls(model, lambda first: press(model) if first else kvcomp.attach(model))
            found[name] = _distances(results, self._masked_reference)
            found[f"{name}, no press"] = self._against_same_stock_calls(calls)
        for name, requests in ENGINE_ROUTES.items():
            found[name] = _distances(requests(model, press), self._masked_reference)
            found[f"{name}, no press"] = _distances(requests(model, None), self._stock.__getitem__)
        return found

    def _masked_reference(self, text: Text) -> Tensor:
        """It is made after the press has run, which tells it the layers and heads that cache."""
        if text not in self._masked:
            logits = masked_logits(self._eager, text.ids, self._press.kept(len(text.context)))
            self.effect = min(self.effect, float((logits - self._stock[text]).abs().max()))
            if self.effect < LEAST_EFFECT:
                raise Unfit(f"The press moves the reference by only {self.effect:.0e}.")
            self._masked[text] = logits
        return self._masked[text]

    def _against_same_stock_calls(self, calls: Callable[..., Iterator[Logits]]) -> Iterator[float]:
        """`attach` must leave a plain cache as the stock model has it, faults of its own included.

        Several stock models do not give with a cache what they give in one pass.
        """
        attached = list(calls(self._model, lambda _: kvcomp.attach(self._model)))
        for ours, stock in zip(attached, calls(self._eager, lambda _: nullcontext()), strict=True):
            yield float((ours.values - stock.values).abs().max())


def _distances(
    results: Iterable[Logits | Likelihood], reference: Callable[[Text], Tensor]
) -> Iterator[float]:
    for result in results:
        yield result.distance(reference(result.text))
