"""How often kvcomp's 95% intervals hold the true mean, on made-up results.

    python experiments/interval_coverage.py

prints that share for each kind of score and number of contexts, of which docs/results.md quotes the
lowest. Each trial is a setting of its own, so one call does them all.
"""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

import kvcomp

CONTEXTS = (2, 3, 5, 10, 30, 100)
# From a generator and, for each question, the number of its context: each question's value.
Draw = Callable[[np.random.Generator, np.ndarray], np.ndarray]


class Scenario(NamedTuple):
    metric: str
    draw: Draw
    truth: float
    most_questions: int = 1  # on a context, which has from 1 up to this many
    baseline: Draw | None = None  # with one, the interval is of the paired difference


def _by_context(values: Callable[[int], np.ndarray], context: np.ndarray) -> np.ndarray:
    return values(context.max() + 1)[context]


def _right(chance: float) -> Draw:
    return lambda random, context: random.random(len(context)) < chance


def _right_together(random: np.random.Generator, context: np.ndarray) -> np.ndarray:
    return random.random(len(context)) < _by_context(lambda n: random.beta(1.5, 0.5, n), context)


def _log_normal(sigma: float) -> Draw:
    return lambda random, context: random.lognormal(0, sigma, len(context))


def _log_normal_together(random: np.random.Generator, context: np.ndarray) -> np.ndarray:
    shared = _by_context(lambda n: random.lognormal(0, 0.8, n), context)
    return shared * random.lognormal(0, 0.6, len(context))


def _graded(random: np.random.Generator, context: np.ndarray) -> np.ndarray:
    return random.beta(2, 4, len(context))


_KL, _MEAN = "kl_divergence", math.exp(1 / 2)
SCENARIOS = {
    "Right or wrong, 90% right": Scenario("score", _right(0.9), 0.9),
    "The same, 75% right, 1 to 12 related questions": Scenario("score", _right_together, 0.75, 12),
    "Graded scores, Beta(2, 4)": Scenario("score", _graded, 1 / 3),
    "KL, log-normal with σ = 1": Scenario(_KL, _log_normal(1), _MEAN),
    "The same, 1 to 12 related questions": Scenario(_KL, _log_normal_together, _MEAN, 12),
    "KL, log-normal with σ = 1.5": Scenario(_KL, _log_normal(1.5), math.exp(1.5**2 / 2)),
    "Difference of 75% from 90% right, 1 to 12 questions": Scenario(
        "score", _right_together, -0.15, 12, _right(0.9)
    ),
    "Difference of two equal graded scores": Scenario("score", _graded, 0, 1, _graded),
    "Difference of two equal KLs, σ = 1": Scenario(_KL, _log_normal(1), 0, 1, _log_normal(1)),
}


def estimates(scenario: Scenario, contexts: int, trials: int) -> pd.DataFrame:
    random = np.random.default_rng(contexts)
    sizes = random.integers(1, scenario.most_questions + 1, trials * contexts)
    context = np.arange(len(sizes)).repeat(sizes)
    names = dict.fromkeys(["model", "benchmark", "press_options", "task"], "")
    shared = names | dict.fromkeys(["ratio", "budget", "byte_fraction", "bits"], np.nan)
    rows = pd.DataFrame({"setting": context // contexts, "context_id": context, **shared})
    rows["sample_id"] = rows.index

    def cell(press: str, draw: Draw) -> pd.DataFrame:
        return rows.assign(press=press, **{scenario.metric: draw(random, context).astype(float)})

    if scenario.baseline is None:
        return kvcomp.summarize(cell("press", scenario.draw), scenario.metric)
    both = [cell("press", scenario.draw), cell("none", scenario.baseline)]
    return kvcomp.compare(pd.concat(both), scenario.metric)


def coverage(scenario: Scenario, contexts: int, trials: int) -> float:
    """A trial without an interval counts as a miss."""
    found = estimates(scenario, contexts, trials)
    return float(((found["low"] <= scenario.truth) & (scenario.truth <= found["high"])).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    shares = {
        name: {count: 100 * coverage(scenario, count, trials) for count in CONTEXTS}
        for name, scenario in SCENARIOS.items()
    }
    print(pd.DataFrame(shares).T.rename_axis("Contexts").to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
