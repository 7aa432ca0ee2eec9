"""The file format of a saved context, as docs/formats.md gives it."""

from dataclasses import replace
from pathlib import Path

import torch

from kvcomp.cache.quantization import Coding
from kvcomp.cache.segment import Segment
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine.context import Context
from kvcomp.model.tokens import Tokens
from kvcomp.prompt.builder import Prompt
from kvcomp.tensor_files import read_tensors, write_tensors

_FORMAT = "kvcomp context"
_VERSION = 1


def write(context: Context, path: Path) -> None:
    prompt, segments = context.prompt, context.stack.copied_out().layers
    tensors = {"ids": prompt.tokens.ids.int(), "spans": prompt.tokens.spans}
    for index, segment in segments.items():
        tensors |= {f"kept.{index}.{name}": column for name, column in segment.columns.items()}
        tensors[f"kept.{index}.lengths"] = torch.tensor(segment.lengths, dtype=torch.int32)
        if segment.channels is not None:
            tensors[f"kept.{index}.channels"] = segment.channels
    for index, states in context.recurrent_states.items():
        tensors |= {f"state.{index}.{name}": state for name, state in states.items()}
    header = {
        "model": context.model,
        "shift": context.model_rope_offset,
        "move": context.press_rope_offset,
        "use_chat_template": prompt.templated,
        "enable_thinking": prompt.thinking,
        "opening": prompt.opening,
        "between_turns": prompt.between_turns,
        "decoding_press": context.decoding_press_name,
        "bits": context.bits,
        "sizes": {
            i: [x.coding.key_size, x.coding.value_size] for i, x in segments.items() if x.coding
        },
        "pending": prompt.pending,
        "truncated": prompt.truncated,
    }
    write_tensors(path, _FORMAT, _VERSION, tensors, header)


def read(path: Path) -> Context:
    tensors, header = read_tensors(path, _FORMAT, _VERSION)
    tokens = Tokens(tensors.pop("ids").long(), tensors.pop("spans"))
    layers: dict[str, dict[int, dict[str, torch.Tensor]]] = {"kept": {}, "state": {}}
    for key, tensor in tensors.items():
        kind, index, name = key.split(".", 2)
        layers[kind].setdefault(int(index), {})[name] = tensor
    segments = {index: _segment(columns) for index, columns in sorted(layers["kept"].items())}
    dtype = getattr(torch, header["model"]["dtype"].removeprefix("torch."))
    for index, sizes in header["sizes"].items():
        coding = Coding(header["bits"], dtype, *sizes)
        segments[int(index)] = replace(segments[int(index)], coding=coding)
    prompt = Prompt(
        tokens,
        header["pending"],
        header["truncated"],
        header["use_chat_template"],
        header["enable_thinking"],
        header.get("opening"),
        header.get("between_turns"),
    )
    return Context(
        prompt,
        SegmentStack(segments),
        recurrent_states=layers["state"],
        model_rope_offset=header["shift"],
        press_rope_offset=header["move"],
        model=header["model"],
        bits=header["bits"],
        decoding_press_name=header["decoding_press"],
    )


def _segment(tensors: dict[str, torch.Tensor]) -> Segment:
    lengths, channels = tensors.pop("lengths").tolist(), tensors.pop("channels", None)
    return replace(Segment.of(tensors, lengths), channels=channels)
