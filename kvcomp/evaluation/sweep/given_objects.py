"""Checking the objects that `run_sweep` is given, and naming them on its command line."""

import inspect
import re
import sys
from collections.abc import Sequence
from typing import Any

import pandas as pd

from kvcomp.evaluation.benchmarks.base import Benchmark
from kvcomp.evaluation.sweep import overrides
from kvcomp.evaluation.sweep.given import DATA_PATH, SweepObjects
from kvcomp.evaluation.sweep.loaded_model import LoadedModel
from kvcomp.evaluation.sweep.scoring import takes_sample


def take_objects(
    words: Sequence[str], model: Any, tokenizer: Any, data: Any, metric: Any, benchmark: Any
) -> tuple[SweepObjects, list[str]]:
    """The objects, and the overrides that stand for them. The model is last, as it is slow."""
    keys = [word.partition("=")[0].lstrip("+~") for word in words]
    added, loaded = [], None
    if benchmark is not None:
        _check_benchmark(benchmark, data)
        _refuse("benchmark", [key for key in keys if key.partition(".")[0] == "benchmark"])
        name = f"{type(benchmark).__module__}.{type(benchmark).__name__}"
        added.append("benchmark=" + re.sub(r"[^\w.]|(?<!\w)(?=\d)", "_", name, flags=re.ASCII))
    if data is not None:
        _check_data(data)
        _refuse("data", [key for key in keys if key == "benchmark.path"])
        _check_takes_data(words)
        if not {"benchmark", "experiment"} & set(keys):
            added.append("benchmark=file")
        added.append(f"benchmark.path={DATA_PATH}")
    if metric is not None:
        if isinstance(metric, str):
            raise TypeError(
                f'metric= takes a function. Give a built-in one as "benchmark.metric={metric}".'
            )
        takes_sample(metric)
        _refuse("metric", [key for key in keys if key in ("metric", "benchmark.metric")])
    if model is not None:
        _refuse("model", [key for key in keys if key in ("model", "model.name")])
        loaded = LoadedModel(model, tokenizer)
        added.append(f"model.name={overrides.literal(loaded.name)}")
    elif tokenizer is not None:
        raise ValueError("tokenizer= belongs to a loaded model. Give that too, as model=.")
    return SweepObjects(loaded, data, benchmark, metric), added


def _refuse(argument: str, keys: Sequence[str]) -> None:
    if keys:
        raise ValueError(f'{argument}= is given as an object, so "{keys[0]}=..." cannot be used.')


def _check_benchmark(benchmark: Any, data: Any) -> None:
    if not isinstance(benchmark, Benchmark):
        hint = f' Give a name as "benchmark={benchmark}".' if isinstance(benchmark, str) else ""
        if inspect.isclass(benchmark):
            hint = f" Build one: {benchmark.__name__}(...)."
        raise TypeError(f"benchmark must be a kvcomp.Benchmark; got {benchmark!r:.80}.{hint}")
    if data is not None:
        raise ValueError("Give data= or benchmark=, not both: a benchmark brings its own data.")


def _check_takes_data(words: Sequence[str]) -> None:
    for word in words:
        key, _, names = word.partition("=")
        if key == "benchmark" and not set(names.split(",")) <= {"file", "perplexity"}:
            raise ValueError(
                f"data= is read by benchmark=file or benchmark=perplexity; got {word}."
            )


def _check_data(data: Any) -> None:
    datasets = sys.modules.get("datasets")  # whoever has a Dataset has imported it
    if isinstance(data, pd.DataFrame) or (datasets and isinstance(data, datasets.Dataset)):
        return
    hint = ""
    if isinstance(data, str) or hasattr(data, "__fspath__"):
        hint = ' Give a file as "benchmark=file", "benchmark.path=...".'
    elif datasets and isinstance(data, datasets.DatasetDict) and data:
        hint = f" Choose a split, such as data[{next(iter(data))!r}]."
    elif isinstance(data, list):
        hint = " For a list of rows, give pandas.DataFrame(rows)."
    raise TypeError(
        f"data must be a datasets.Dataset or a pandas DataFrame; got {type(data).__name__}.{hint}"
    )
