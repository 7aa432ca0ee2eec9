"""A workload's rounds as text: medians, ranges, ratios, and whether its target is met."""

import statistics

from experiments.race.job import Measures, Outcome
from experiments.race.workloads import Target, Workload

Lanes = dict[str, list[Measures]]

_UNITS = {
    "seconds": ("s", 1),
    "step": ("ms per step", 1000),
    "attention": ("ms of attention in a step", 1000),
    "allocated": ("MB allocated in a layer's step", 1e-6),
    "added operations": ("operations added to a layer", 1),
    "for a context": ("s for a context", 1),
    "added to a context": ("ms added to a context", 1000),
    "added to a step": ("ms added to a step", 1000),
    "outside the model": ("ms of a step outside the model", 1000),
    "megabytes": ("MB", 1),
    "operations": ("operations a layer", 1),
}


def lines(workload: Workload, outcome: Outcome) -> list[str]:
    found = [summary(outcome.lanes, measure) for measure in workload.shown if outcome.lanes]
    if workload.target is not None:
        found.append(verdict(workload.target, outcome.lanes, workload.shown[0]))
    return found + outcome.problems


def summary(lanes: Lanes, measure: str) -> str:
    """Each lane's median and range, and its ratio to today's kvcomp."""
    (unit, factor), parts, ours = _UNITS[measure], [], 0.0
    for lane, rounds in lanes.items():
        values = [factor * x[measure] for x in rounds]
        median = statistics.median(values)
        digits = 2 if median < 10 else 1
        part = f"{lane} {median:.{digits}f}"
        if len(values) > 1:
            part += f" ({min(values):.{digits}f}-{max(values):.{digits}f})"
        if lane == "kvcomp":
            ours = median
        elif ours:
            part += f" = {median / ours:.2f}x"
        if measure == "seconds" and (share := rounds[0].get("share", 1)) < 1:
            part += f" [scaled up from {share:.0%} of its calls a round]"
        parts.append(part)
    return f"{unit}: {', '.join(parts)}"


def verdict(target: Target, lanes: Lanes, measure: str) -> str:
    named = [target.lane] if target.over is None else [target.lane, target.over]
    unit, factor = _UNITS[measure]
    name, unit = " / ".join(named), f" {unit}" if target.over is None else "x"
    wanted = f"{'at least' if target.at_least else 'at most'} {target.bound:g}{unit}"
    if missing := [lane for lane in named if lane not in lanes]:
        return f"target: {name} {wanted}: NOT MEASURED, no round of {' or '.join(missing)}"
    medians = [statistics.median(factor * x[measure] for x in lanes[lane]) for lane in named]
    figure = medians[0] if target.over is None else medians[0] / medians[1]
    is_met = figure >= target.bound if target.at_least else figure <= target.bound
    return (
        f"target: {name} = {figure:.2f}{unit}, {wanted}: {'MET' if is_met else 'MISSED'} "
        f"(rounds: {min(len(lanes[lane]) for lane in named)})"
    )
