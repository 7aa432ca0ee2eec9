"""The file format of a saved context, as docs/formats.md gives it."""

from dataclasses import replace
from pathlib import Path

import torch

from kvcomp.cache.kept import Kept
from kvcomp.cache.quantization import Coding
from kvcomp.pipeline.contents import Contents
from kvcomp.pipeline.prompt import Prompt
from kvcomp.tensor_files import read_tensors, write_tensors
from kvcomp.tokens import Tokens

_FORMAT = "kvcomp context"
_VERSION = 1


def write(contents: Contents, path: Path) -> None:
    prompt = contents.prompt
    tensors = {"ids": prompt.tokens.ids.int(), "spans": prompt.tokens.spans}
    for index, kept in contents.kept.items():
        tensors[f"kept.{index}.keys"] = kept.keys
        tensors[f"kept.{index}.values"] = kept.values
        tensors[f"kept.{index}.positions"] = kept.positions
        tensors[f"kept.{index}.lengths"] = torch.tensor(kept.lengths, dtype=torch.int32)
        tensors |= {f"kept.{index}.notes.{name}": note for name, note in kept.notes.items()}
        if kept.channels is not None:
            tensors[f"kept.{index}.channels"] = kept.channels
    for index, states in contents.states.items():
        tensors |= {f"state.{index}.{name}": state for name, state in states.items()}
    header = {
        "model": contents.model,
        "shift": contents.shift,
        "move": contents.move,
        "use_chat_template": prompt.templated,
        "enable_thinking": prompt.thinking,
        "decoding_press": contents.decoder_name,
        "bits": contents.bits,
        "sizes": {
            i: [x.coding.key_size, x.coding.value_size]
            for i, x in contents.kept.items()
            if x.coding
        },
        "pending": prompt.pending,
        "truncated": prompt.truncated,
    }
    write_tensors(path, _FORMAT, _VERSION, tensors, header)


def read(path: Path) -> Contents:
    tensors, header = read_tensors(path, _FORMAT, _VERSION)
    tokens = Tokens(tensors.pop("ids").long(), tensors.pop("spans"))
    layers: dict[str, dict[int, dict[str, torch.Tensor]]] = {"kept": {}, "state": {}}
    for key, tensor in tensors.items():
        kind, index, name = key.split(".", 2)
        layers[kind].setdefault(int(index), {})[name] = tensor
    kept = {index: _kept(parts) for index, parts in sorted(layers["kept"].items())}
    dtype = getattr(torch, header["model"]["dtype"].removeprefix("torch."))
    for index, sizes in header["sizes"].items():
        kept[int(index)] = replace(kept[int(index)], coding=Coding(header["bits"], dtype, *sizes))
    prompt = Prompt(
        tokens,
        header["pending"],
        header["truncated"],
        header["use_chat_template"],
        header["enable_thinking"],
    )
    return Contents(
        prompt,
        kept,
        layers["state"],
        header["shift"],
        header["move"],
        header["model"],
        header["bits"],
        header["decoding_press"],
    )


def _kept(parts: dict[str, torch.Tensor]) -> Kept:
    lengths = parts["lengths"].tolist()
    kept = Kept.build(parts["keys"], parts["values"], parts["positions"], lengths, len(lengths))
    notes = {k.removeprefix("notes."): x for k, x in parts.items() if k.startswith("notes.")}
    return replace(kept, notes=notes, channels=parts.get("channels"))
