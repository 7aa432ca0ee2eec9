"""Confidence intervals for a mean over contexts, which hold with few contexts too.

Questions on one context share a compressed cache, so they tend to fail together, and contexts are
the unit. The method is a Bayesian bootstrap with one more context, which stands for those that were
not drawn: a low one for the interval's lower end, and a high one for its upper end. For scores that
are right or wrong, one to a context, that is the Clopper-Pearson interval.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_LEAST_DRAWS, _DRAWS_IN_A_TAIL = 10_000, 20
_AT_ONCE = 250  # draws, and groups; bounds the memory
_MARGIN = 3  # standard deviations; this and the next are set by experiments/interval_coverage.py
_MOST_TAIL_FACTOR = 2.5
_DIGITS = 12  # values that agree in these are equal but for rounding

Limits = tuple[float, float]


class Questions(NamedTuple):
    """A task's mean is the total of its `values` over the total of their `weights`."""

    values: np.ndarray
    weights: np.ndarray
    contexts: np.ndarray  # the number of each question's context
    tasks: np.ndarray


@dataclass(frozen=True)
class Contexts:
    """What one mean is made of. A context's residual is its part in the mean's error."""

    mean: float
    shares: np.ndarray  # of the mean's weight
    residuals: np.ndarray
    distinct: int  # how many different means the contexts have
    limits: Limits  # of the values that a question could have
    is_right_or_wrong: bool

    @classmethod
    def of(cls, questions: Questions, limits: Limits) -> "Contexts":
        """Tasks weigh the same."""
        places = tuple(
            np.unique(x, return_inverse=True)[1] for x in (questions.contexts, questions.tasks)
        )
        totals, weights = np.zeros((2, *(x.max() + 1 for x in places)))  # [contexts, tasks]
        np.add.at(totals, places, questions.values)
        np.add.at(weights, places, questions.weights)
        count, tasks = weights.shape
        means = totals.sum(0) / weights.sum(0)
        # A task's own mean lies too near its few contexts. With one, it tells nothing of them.
        in_task = (weights > 0).sum(0)
        centres = np.where(in_task > 1, means, means.mean())
        widening = np.sqrt(np.where(in_task > 1, (1 - 1 / count) / (1 - 1 / in_task.clip(2)), 1))
        scale = 1 / (tasks * weights.sum(0))
        shares = weights @ scale
        residuals = (totals - centres * weights) @ (widening * scale)
        residuals -= shares * residuals.sum()
        own = totals @ scale / shares
        distinct = len(np.unique((own / (np.abs(own).max() or 1)).round(_DIGITS)))
        is_right_or_wrong = limits[1] == 1 and bool(np.isin(questions.values, (-1, 0, 1)).all())
        # Differences that cancel may leave a last digit.
        mean = 0.0 if abs(means.mean()) < 10**-_DIGITS * np.abs(own).mean() else means.mean()
        return cls(float(mean), shares, residuals, distinct, limits, is_right_or_wrong)

    def unseen(self, confidence: float) -> Limits:
        """The means of the low and the high context that are added.

        Graded values are taken to reach some standard deviations beyond those that were seen: at
        95%, 60 if there are two different values, 13 with three, 4.2 with ten, and at last 3.
        """
        if self.is_right_or_wrong or self.distinct == 1:
            return self.limits
        seen = self.mean + self.residuals / self.shares
        margin = _MARGIN * seen.std(ddof=1) * (1 - confidence) ** (-1 / (self.distinct - 1))
        low = seen.min() - margin * _tail_factor(-seen, self.limits[0])
        high = seen.max() + margin * _tail_factor(seen, self.limits[1])
        return max(low, self.limits[0]), min(high, self.limits[1])


def _tail_factor(values: np.ndarray, limit: float) -> float:
    """Skewed values of one sign, as KL's are, owe much of their mean to rare large ones."""
    if math.isfinite(limit) or values.min() < 0:
        return 1
    return min((values.max() / values.mean()) ** 2, _MOST_TAIL_FACTOR)


def intervals(groups: Sequence[Contexts], confidence: float) -> np.ndarray:
    """`[groups, 2]`. There is none for one context, or for equal values of an unbounded metric."""
    found, by_size = np.full((len(groups), 2), np.nan), defaultdict(list)
    for index, group in enumerate(groups):
        if len(group.shares) > 1 and np.isfinite(group.unseen(confidence)).all():
            by_size[len(group.shares)].append(index)
    for members in by_size.values():  # drawing is the slow part, so these share their draws
        for start in range(0, len(members), _AT_ONCE):
            some = members[start : start + _AT_ONCE]
            found[some] = _ends([groups[index] for index in some], confidence)
    return found


def least_contexts(confidence: float) -> int:
    """With fewer, all contexts favour the same side by chance more often than that allows."""
    return math.ceil(-math.log2((1 - confidence) / 2))


def _ends(groups: Sequence[Contexts], confidence: float) -> np.ndarray:
    """Of groups with equally many contexts. The added context weighs as much as the heaviest."""
    tail, random = (1 - confidence) / 2, np.random.default_rng(0)
    shares = np.stack([group.shares for group in groups], axis=1)
    residuals = np.stack([group.residuals for group in groups], axis=1)
    means = np.array([[group.mean] for group in groups])
    reach = np.array([group.unseen(confidence) for group in groups]) - means
    count = _AT_ONCE * math.ceil(max(_LEAST_DRAWS, _DRAWS_IN_A_TAIL / tail) / _AT_ONCE)
    errors, weights, added = np.empty((3, len(groups), count), np.float32)
    for start in range(0, count, _AT_ONCE):
        draws = random.standard_exponential((len(shares) + 1, _AT_ONCE))
        place = np.s_[:, start : start + _AT_ONCE]
        errors[place], weights[place] = residuals.T @ draws[1:], shares.T @ draws[1:]
        added[place] = shares.max(0)[:, None] * draws[0]
    weights += added
    ends = np.empty_like(reach)
    for side, rank in enumerate([int(tail * count), count - 1 - int(tail * count)]):
        drawn = (errors + added * reach[:, side, None].astype(np.float32)) / weights
        ends[:, side] = np.partition(drawn, rank, axis=1)[:, rank]
    limits = np.array([group.limits for group in groups])
    # Where nothing can lie beyond the mean, such as 100%, the interval ends there.
    ends = np.where(reach == 0, 0, ends)
    return (means + ends).clip(limits[:, :1], limits[:, 1:])
