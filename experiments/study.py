"""The study's table and plots, from its results: `python experiments/study.py FOLDER OUT`."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import kvcomp

TITLES = {"synthetic": "RULER-style suite", "file": "SQuAD"}
_CELL = ["benchmark", "query_aware", "press", "ratio"]
_METRICS = {"score": 3, "kl_divergence": 3, "top1_agreement": 3}  # and their decimals


def table(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell: means and intervals, and no text of the data."""

    def means(metric: str) -> pd.DataFrame:
        return kvcomp.summarize(results, metric, by="query_aware").set_index(_CELL)

    columns = {"questions": means("score")["questions"]}
    for metric, decimals in _METRICS.items():
        found = means(metric)[["mean", "low", "high"]].round(decimals)
        columns |= {f"{metric}_{x}".removesuffix("_mean"): found[x] for x in found}
    columns["cache_bytes"] = means("cache_bytes")["mean"].round().astype(int)
    return pd.DataFrame(columns).rename(index=TITLES, level="benchmark")


def rankings(results: pd.DataFrame, metric: str) -> Figure:
    figure = Figure(figsize=(13, 8.5), layout="constrained")
    for ax, (name, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        kvcomp.plot_ranking(results[results["benchmark"] == name], ax, metric=metric)
        ax.set_title(title)
    figure.axes[0].get_legend().remove()  # type: ignore[union-attr]
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of experiment=study")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    # With one question in a task, only resampling across the tasks gives an honest interval.
    results = kvcomp.load_results(options.folder).assign(task="all")
    options.out.mkdir(parents=True, exist_ok=True)
    table(results).to_csv(options.out / "summary.csv")
    unseen = results[~results["query_aware"]]
    for metric in ("score", "kl_divergence"):
        rankings(unseen, metric).savefig(options.out / f"{metric}.png", dpi=100)


if __name__ == "__main__":
    main()
