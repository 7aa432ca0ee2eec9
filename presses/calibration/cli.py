"""`kvcomp-calibrate`: its options, and the files that it reads."""

import argparse
import inspect
import json
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

import presses
from kvcomp import Press, ScorerPress, as_command, read_records, read_text
from presses.calibration.job import checked
from presses.calibration.run import RECIPES, calibrate

_PRESSES = {recipe.method.name: recipe.press for recipe in RECIPES}
_COUNTS = ("samples", "length", "steps", "seed")
_TEXT, _RECORDS = ("", ".txt", ".md", ".rst", ".text"), (".json", ".jsonl", ".ndjson")
_ARRAYS = (".npy", ".npz", ".safetensors", ".pt")
_SUFFIXES = (*_TEXT[1:], *_RECORDS, *_ARRAYS)


@as_command("kvcomp-calibrate")
def main(words: list[str]) -> None:
    options = _parser().parse_args(words)
    press = _press(_PRESSES[options.method], options.set)
    files = [file for path in options.data for file in files_in(path.expanduser())]
    if options.out.exists() and any(options.out.samefile(file) for file in files):
        raise ValueError(f"--out {options.out} is also among the data. Choose another name.")
    data = [x for file in files for x in read_items(file, options.field, options.encoding)]
    fitted: Any = calibrate(
        press,
        options.model,
        data,
        options.out,
        overwrite=options.overwrite,
        model_kwargs=_loading(options),
        **{name: getattr(options, name) for name in _COUNTS},
    )
    print(fitted.weights)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvcomp-calibrate",
        description="Fit the learned part of a press to a model, from your texts or embeddings. "
        "It prints the path of the file, which the press takes as `weights`.",
    )
    add = parser.add_argument
    add("method", choices=_PRESSES)
    add("--model", required=True, help="a name on the Hugging Face Hub, or a folder")
    add("--data", required=True, type=Path, nargs="+", action="extend", metavar="PATH",
        help="text, JSON, JSONL, .npy, .npz, .safetensors or .pt files, or folders")  # fmt: skip
    add("--out", required=True, type=Path, help="the safetensors file to write")
    add("--set", default=[], action="append", metavar="NAME=VALUE",
        help="an argument of the press, such as model_type=linear or press=KnormPress")  # fmt: skip
    add("--samples", type=int, help="how many pieces of the data to use (default: %(default)s)")
    add("--length", type=int, help="tokens in a piece (default: %(default)s)")
    add("--steps", type=int, help="training steps for each layer, for kvzap and fast_kvzip")
    add("--seed", type=int, help="default: %(default)s")
    add("--field", default="text", help="where JSON records hold the text (default: text)")
    add("--encoding", help="of the text files (default: UTF-8, UTF-16 or UTF-32)")
    add("--device", help="cpu, cuda:0, or auto to spread the model (default: a GPU if any)")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"],
        help="default: float32 on a CPU, and else the model's own")  # fmt: skip
    add("--revision", help="the model's branch, tag or commit")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    defaults = inspect.signature(calibrate).parameters
    parser.set_defaults(**{name: defaults[name].default for name in _COUNTS})
    return parser


def _press(kind: type[Press], settings: list[str]) -> Press:
    known, arguments = list(inspect.signature(kind).parameters), {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or name not in known:
            raise ValueError(f"--set takes NAME=VALUE, with one of {known}; got {setting!r}.")
        arguments[name] = _scorer(value) if name == "press" else _value(value)
    return kind(**arguments)


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _scorer(name: str) -> ScorerPress:
    kind = getattr(presses, name, None)
    if not (isinstance(kind, type) and issubclass(kind, ScorerPress)):
        raise ValueError(f"--set press= takes a scorer's class, such as KnormPress; got {name!r}.")
    return kind()


def _loading(options: argparse.Namespace) -> dict[str, Any]:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        kind = torch.empty(0, device=None if device == "auto" else device).device.type
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {device} cannot be used: {error}") from None
    on_cpu = not torch.cuda.is_available() if device == "auto" else kind == "cpu"
    return {
        "device_map" if device == "auto" else "device": device,
        "dtype": options.dtype or ("float32" if on_cpu else "auto"),
        "revision": options.revision,
    }


def files_in(path: Path) -> list[Path]:
    """The file itself, or those of a known kind in a folder and below it, but no hidden ones."""
    if not path.exists():
        raise FileNotFoundError(f"There is nothing at {path.absolute()}.")
    if not path.is_dir():
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and file.suffix.lower() in _SUFFIXES
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise ValueError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}.")
    return files


def read_items(path: Path, field: str, encoding: str | None) -> list[str | Tensor]:
    suffix = path.suffix.lower()
    if suffix in _TEXT:
        items = [checked(read_text(path, encoding), str(path))]
    elif suffix in _RECORDS:
        items = [checked(_field(x, field, at), at) for at, x in read_records(path, encoding)]
    elif suffix in _ARRAYS:
        items = [checked(x, at) for at, x in _embeddings(str(path), _arrays(path))]
    else:
        raise ValueError(f"{path} is of no known kind. Give a file in {', '.join(_SUFFIXES)}.")
    if not any(len(item.strip() if isinstance(item, str) else item) for item in items):
        raise ValueError(f"{path} is empty.")
    return items


def _field(record: Any, field: str, place: str) -> str:
    if isinstance(record, dict):
        if field not in record:
            raise ValueError(
                f"{place} has no field {field!r}, only {sorted(record)}. Name one with --field."
            )
        record = record[field]
    if not isinstance(record, str):
        raise ValueError(f"{place} must hold text; got {json.dumps(record)[:40]}.")
    return record


def _arrays(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(sorted(load_file(path).items()))
        if path.suffix.lower() == ".pt":
            return torch.load(path, map_location="cpu", weights_only=True)
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or holds more than tensors.") from None
    except Exception as error:  # each library fails in its own way on a damaged file
        raise ValueError(f"{path} cannot be read as embeddings: {error}") from None


def _embeddings(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each `[tokens, width]` in a mapping, a list or a batch."""
    if isinstance(value, dict | list | tuple) or getattr(value, "ndim", None) == 3:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _embeddings(f"{place}[{key!r}]", item)
    else:
        yield place, value


if __name__ == "__main__":
    sys.exit(main())
