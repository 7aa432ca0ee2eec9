"""One cell on one context: the size that its press gets, and whether that met the target."""

import math
from dataclasses import dataclass

from kvcomp.engine.context import Context
from kvcomp.errors import Failure
from kvcomp.evaluation.results.names import fraction_text
from kvcomp.evaluation.sweep.byte_axis.byte_model import ByteModel
from kvcomp.evaluation.sweep.byte_axis.resize import FoundSize, resized
from kvcomp.evaluation.sweep.plan import PressSpec
from kvcomp.press.base import Press

_STEP_GROWTH = 4  # from one correction of a budget to the next
# A context falls short if it leaves both this share of its bytes unused, and room for these tokens.
_SHORT_SHARE, _SHORT_TOKENS = 0.1, 2


@dataclass(eq=False)
class Sizing:
    """A cell with no `byte_fraction` is only measured."""

    spec: PressSpec
    tokens: int
    press: Press | None
    model: ByteModel | None = None  # of a press that kvcomp sizes
    size: FoundSize | None = None
    measured: float | None = None
    falls_short: bool = False
    _step: int = 0

    def find_size(self, model: ByteModel | Failure) -> Failure | None:
        """Size the press, or say why that cannot be done."""
        assert self.spec.byte_fraction is not None
        if isinstance(model, Failure):
            return model
        budget = model.budget(self.tokens, self.spec.byte_fraction)
        if budget < 1:
            cause = "one entry for each head, with its side information, takes more"
            return Failure.of(self._out_of_reach(cause, model.fraction(self.tokens, 1)))
        self.model = model
        self._resize(budget)
        return None

    def review(self, context: Context) -> Press | None:
        """Measure what the press made. If it is too large, give a smaller press, or raise."""
        self.measured = measured = context.stack.own_bytes / context.uncompressed_16_bit_bytes
        if (target := self.spec.byte_fraction) is None:
            return None
        if measured <= target:
            unused = target - measured
            self.falls_short = unused > max(_SHORT_SHARE * target, _SHORT_TOKENS / self.tokens)
            return None
        if self.model is None or self.size is None:
            raise ValueError(
                f"The press sizes itself, and stored {measured:.4g} of the bytes of a context of "
                f"{self.tokens} tokens, which is more than byte_fraction={fraction_text(target)}."
            )
        if self.size.budget == 1:
            raise self._out_of_reach("the press keeps more even at its smallest size", measured)
        excess = measured - self.model.fraction(self.tokens, self.size.budget)
        over = self.size.budget - self.model.budget(self.tokens, target - excess)
        self._step = max(1, over, _STEP_GROWTH * self._step)
        self._resize(max(1, self.size.budget - self._step))
        return self.press

    def columns(self) -> dict[str, float | None]:
        columns = {"measured_byte_fraction": self.measured}
        if self.size is not None:
            columns |= {"found_budget": self.size.budget, "found_ratio": self.size.ratio}
        return columns

    def _resize(self, budget: int) -> None:
        assert self.press is not None
        self.size = FoundSize.of(budget, self.tokens)
        self.press = resized(self.press, self.spec.size_options, self.size)

    def _out_of_reach(self, cause: str, smallest: float) -> ValueError:
        assert self.spec.byte_fraction is not None
        digits = 2 - math.floor(math.log10(smallest))
        return ValueError(
            f"byte_fraction={fraction_text(self.spec.byte_fraction)} is out of reach on a context "
            f"of {self.tokens} tokens: {cause}. The smallest that works there is "
            f"{math.ceil(smallest * 10**digits) / 10**digits:g}."
        )
