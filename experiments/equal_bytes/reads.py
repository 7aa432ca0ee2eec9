"""The table and plot at equal bytes read: `python -m experiments.equal_bytes.reads FOLDER OUT`."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import kvcomp

_CELL = ["press", "target_read_fraction"]
_METRICS = ("score", "kl_divergence")
_PARTNERS = ("condense", "kvzip_4_bits")
_SIZES = ["read_fraction", "measured_byte_fraction", "device_bytes", "host_bytes", "context_tokens"]
_LABELS = {
    "condense": "Condense",
    "condense_then_quest": "Condense, then Quest",
    "kvzip": "KVzip",
    "kvzip_4_bits": "KVzip,",  # its bits follow
    "low_bit_keys": "2-bit keys",
    "quest": "Quest",
    "quest_sparse_frontier": "Quest, by group",
    "rocketkv": "RocketKV",
    "shadowkv_small": "ShadowKV",
    "top_k_oracle": "top-k oracle",
    "vattention_quest": "vAttention",
}


def table(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell, with no text of the data."""

    def estimates(found: pd.DataFrame, column: str, name: str) -> pd.DataFrame:
        names = {column: name, "low": f"{name}_low", "high": f"{name}_high"}
        return found[[*_CELL, *names]].rename(columns=names)

    rows = kvcomp.summarize(results)[[*_CELL, "questions", "contexts"]]
    parts = [estimates(kvcomp.summarize(results, x), "mean", x) for x in _METRICS]
    for partner in _PARTNERS:
        for metric in _METRICS:
            pairs = kvcomp.compare(results, metric, against=partner)
            pairs = pairs.dropna(subset="target_read_fraction")  # the others have no one partner
            parts.append(estimates(pairs, "difference", f"{metric}_minus_{partner}"))
    parts += [estimates(kvcomp.summarize(results, x), "mean", x)[[*_CELL, x]] for x in _SIZES]
    for part in parts:
        rows = rows.merge(part, how="left", on=_CELL)
    return rows


def plot(results: pd.DataFrame) -> Figure:
    """Each metric against the bytes that are held, and against those that are read."""
    figure = Figure(figsize=(12, 8), layout="constrained")
    colors = {name: f"C{number}" for number, name in enumerate(_LABELS)}
    colors |= {"vattention_quest": "navy", "rocketkv": "gold"}  # the usual ten have a grey
    for axes, metric in zip(figure.subplots(2, 2), _METRICS, strict=True):
        for ax, x in zip(axes, ("held", "read"), strict=True):
            kvcomp.plot_tradeoff(
                results, ax, metric=metric, x=x, pareto_front=False, labels=_LABELS, colors=colors
            )
            if metric == "kl_divergence":
                ax.set(yscale="log", ylim=(1e-4, 5))
            if (metric, x) != ("score", "read"):
                ax.get_legend().remove()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    results = kvcomp.load_results(options.folder).assign(task="all")  # questions weigh the same
    options.out.mkdir(parents=True, exist_ok=True)
    table(results).to_csv(options.out / "equal_reads.csv", index=False, float_format="%.4g")
    plot(results).savefig(options.out / "quality_against_reads.png", dpi=100)


if __name__ == "__main__":
    main()
