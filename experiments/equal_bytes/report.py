"""The study's table and plot: `python -m experiments.equal_bytes.report FOLDER OUT`.

Each results folder inside FOLDER is one part of the study. The plot is of the part named `main`.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import kvcomp

_CELL = ["press", "press_options", "byte_fraction", "bits"]
_NAMED_LINES = 9  # as many as a plot has colours for
_DEFAULT = "condense with its defaults"


def table(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell, with no text of the data. All questions weigh the same."""
    pooled = results.assign(task="all")

    def estimates(found: pd.DataFrame, column: str, name: str) -> pd.DataFrame:
        names = {column: name, "low": f"{name}_low", "high": f"{name}_high"}
        return found[[*_CELL, *names]].rename(columns=names)

    rows = kvcomp.summarize(pooled)[[*_CELL, "questions", "contexts"]]
    parts = [
        estimates(kvcomp.summarize(pooled, metric), "mean", metric)
        for metric in ("kl_divergence", "score")
    ]
    for metric in ("kl_divergence", "score"):  # paired, against the press with its defaults
        pairs = kvcomp.compare(_with_default_named(pooled), metric, against=_DEFAULT)
        pairs = pairs.dropna(subset="byte_fraction")  # a press with its own size has no partner
        parts.append(estimates(pairs, "difference", f"{metric}_minus_condense"))
    cells = results.groupby(_CELL, dropna=False)
    parts.append(cells[["measured_byte_fraction", "context_tokens"]].mean().reset_index())
    for task, own in results.groupby("task"):
        counts = own.groupby(_CELL, dropna=False)["score"].agg(["sum", "count"])
        parts.append(counts.set_axis([f"{task}_right", f"{task}_asked"], axis=1).reset_index())
    for part in parts:
        rows = rows.merge(part, how="left", on=_CELL)
    return rows


def _with_default_named(results: pd.DataFrame) -> pd.DataFrame:
    return results.assign(press=results["press"].mask(_is_default_condense(results), _DEFAULT))


def _is_default_condense(results: pd.DataFrame) -> pd.Series:
    changed = results["press_options"].str.contains(r"=false|bits=\d")
    return (results["press"] == "condense") & ~changed


def plot(results: pd.DataFrame) -> Figure:
    """The best presses on the byte axis, without the ablation's variants."""
    is_variant = results["press"].isin(["condense", "fit_kvzip"]) & ~_is_default_condense(results)
    shown = results[results["byte_fraction"].notna() & ~is_variant]
    shown = shown.assign(task="all", press_options="")
    line = shown["press"] + shown["bits"].fillna(16).astype(str)
    best = shown["kl_divergence"].groupby(line).mean().nsmallest(_NAMED_LINES)
    shown = shown[line.isin(best.index)]
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    kvcomp.plot_tradeoff(shown, left, metric="score")
    kvcomp.plot_tradeoff(shown, right, metric="kl_divergence")
    right.autoscale(axis="y")
    right.set_yscale("log")
    left.get_legend().remove()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    folders = sorted(records.parent for records in options.folder.glob("*/records"))
    parts = {folder.name: kvcomp.load_results(folder) for folder in folders}
    if "main" not in parts:
        parser.error(f"{options.folder} has no results folder named main.")
    for name, results in parts.items():
        if "condense" not in set(results["press"]):
            parser.error(f"The part {name} has no answers of condense to compare with.")
    options.out.mkdir(parents=True, exist_ok=True)
    tables = pd.concat({name: table(results) for name, results in parts.items()}, names=["part"])
    tables.droplevel(1).to_csv(options.out / "summary.csv", float_format="%.4g")
    plot(parts["main"]).savefig(options.out / "quality_against_bytes.png", dpi=100)


if __name__ == "__main__":
    main()
