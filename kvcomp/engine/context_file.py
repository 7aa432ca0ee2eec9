"""Saving a context and loading it, in the format that docs/formats.md gives."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, get_args, get_type_hints
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kvcomp.cache import aging
from kvcomp.cache.codecs import Codec, check_bits, codec_as_json, codec_from_json
from kvcomp.cache.coding import Coding
from kvcomp.cache.consistency import check_layer, form, require
from kvcomp.cache.segment import SIDES, Segment
from kvcomp.cache.stack import SegmentStack
from kvcomp.engine import context_file_index
from kvcomp.engine.context import Context
from kvcomp.engine.context_file_v1 import upgraded
from kvcomp.engine.forward import ForwardCall, RowInput
from kvcomp.engine.layer_views import AttendedLayer
from kvcomp.engine.rows import Row
from kvcomp.engine.runtime import lock_of
from kvcomp.keys import unwatched
from kvcomp.model.caches import RecurrentStates
from kvcomp.model.calls import evaluating, modules_in_training
from kvcomp.model.parts import ModelParts
from kvcomp.model.tokens import EMBEDDED, Role, Span, Tokens
from kvcomp.prompt.builder import Prompt
from kvcomp.prompt.chat import QuestionFrame
from kvcomp.prompt.messages import Transcript, checked_messages
from kvcomp.tensor_files import read_any_version, write_tensors

log = logging.getLogger(__name__)

_FORMAT = "kvcomp context"
_VERSION = 2
# A release that knows no chat messages would ask its questions wrongly, so it must refuse those.
_VERSION_WITH_FRAME = 3
_VERSION_WITH_INDEX = 4  # likewise, as it would read everything. The frame is optional here.
_HEADER_TYPES = {  # a key that may be None may also be missing, as it is in older files
    "model": (dict,),
    "shift": (int,),
    "move": (int,),
    "use_chat_template": (bool,),
    "enable_thinking": (bool,),
    "opening": (str, NoneType),
    "between_turns": (str, NoneType),
    "chat_template_kwargs": (dict, NoneType),
    "decoding_press": (str, NoneType),
    "segments": (dict,),
    "aliases": (dict,),
    "pending": (str,),
    "truncated": (int,),
    "roles": (list, NoneType),
    "transcript": (dict, NoneType),
}


def write(context: Context, path: Path) -> None:
    prompt, layers = context.prompt, context.stack.copied_out().layers
    tensors = {"ids": prompt.tokens.ids.int(), "spans": prompt.tokens.spans}
    for index, segments in layers.items():
        for number, segment in enumerate(segments):
            tensors |= {f"kept.{index}.{number}.{k}": x for k, x in _tensors_of(segment).items()}
    for index, states in context.recurrent_states.items():
        tensors |= {f"state.{index}.{name}": state for name, state in states.items()}
    # Segments may share a codec's tables or their channels. Those are written, and counted, once.
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    aliases = {k: first_names[id(x)] for k, x in tensors.items() if first_names[id(x)] != k}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in aliases}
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
        "answer_rounding": aging.as_json(context.answer_rounding),
        "segments": {i: [_codings_of(x) for x in segments] for i, segments in layers.items()},
        "aliases": aliases,
        "pending": prompt.pending,
        "truncated": prompt.truncated,
    }
    roles, counts = prompt.tokens.roles.unique_consecutive(return_counts=True)
    header["roles"] = list(zip(roles.tolist(), counts.tolist(), strict=True))
    if prompt.transcript is not None:
        header["transcript"] = _as_json(prompt.transcript)
    if prompt.variables:
        header["chat_template_kwargs"] = dict(prompt.variables)
    if prompt.frame is not None:
        header["question_frame"] = asdict(prompt.frame)
    version = _VERSION if prompt.frame is None else _VERSION_WITH_FRAME
    if context.index is not None:
        of_index, header["index"] = context_file_index.written(context)
        tensors, version = tensors | of_index, _VERSION_WITH_INDEX
    write_tensors(path, _FORMAT, version, tensors, header)


def _as_json(transcript: Transcript) -> dict[str, Any] | None:
    given = vars(transcript) | {"now": transcript.now.isoformat()}
    given |= {name: list(given[name]) for name in ("messages", "tools")}
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(given, allow_nan=False)) == given:
            return given
    log.warning(
        "The context is saved with its tokens but without its messages and tools, which JSON "
        "cannot hold as they are. To go on with its tools later, give their results as text."
    )
    return None


def _tensors_of(segment: Segment) -> dict[str, Tensor]:
    tensors = {**segment.columns, "lengths": torch.tensor(segment.lengths, dtype=torch.int32)}
    for side, coding in segment.codings.items():
        tensors |= {f"{side}.tables.{name}": x for name, x in coding.tables.items()}
        if coding.channels is not None:
            tensors[f"{side}.channels"] = coding.channels
    return tensors


def _codings_of(segment: Segment) -> dict[str, Any]:
    return {
        side: {"size": x.size, "codec": None if x.codec is None else codec_as_json(x.codec)}
        for side, x in segment.codings.items()
    }


def read(path: Path) -> Context:
    versions = [1, _VERSION, _VERSION_WITH_FRAME, _VERSION_WITH_INDEX]
    version, tensors, header = read_any_version(path, _FORMAT, versions)
    try:
        if version == 1:
            tensors, header = upgraded(tensors, header)
        _check_header(header, version)
        return _context(tensors, header)
    except ValueError as error:
        raise ValueError(f"{path} cannot be used: {str(error).rstrip('.')}.") from error
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"{path} cannot be used: its header does not describe its tensors ({error!r})."
        ) from error


def _check_header(header: dict[str, Any], version: int) -> None:
    def check_types(values: dict[str, Any], kinds: dict[str, Any]) -> None:
        for key, own in kinds.items():
            require(type(values.get(key)) in own, f"its header's `{key}` is {values.get(key)!r}")

    check_types(header, _HEADER_TYPES)
    check_bits(header["bits"])
    has_frame, has_index = "question_frame" in header, "index" in header
    fault = f"its header has {'an' if has_index else 'no'} `index`, in version {version}"
    require(has_index == (version == _VERSION_WITH_INDEX), fault)
    fault = f"its header has {'a' if has_frame else 'no'} `question_frame`, in version {version}"
    require(has_index or has_frame == (version == _VERSION_WITH_FRAME), fault)
    if has_frame:
        hints = get_type_hints(QuestionFrame)
        given = hints.keys() & header["question_frame"].keys()
        check_types(header["question_frame"], {x: get_args(hints[x]) or [hints[x]] for x in given})


def _tokens(ids: Tensor, spans: Tensor, header: dict[str, Any]) -> Tokens:
    shift, move = header["shift"], header["move"]
    is_list = ids.dtype in (torch.int32, torch.int64) and ids.ndim == 1 and len(ids) > 0
    require(is_list and ids.min() >= EMBEDDED, f"`ids`, which is {form(ids)}, holds no token ids")
    fits = spans.dtype == torch.uint8 and spans.shape == ids.shape and spans.max() <= max(Span)
    require(fits, f"`spans`, which is {form(spans)}, does not give a span for each of the `ids`")
    require(not shift or (spans == Span.IMAGE).any(), f"`shift` is {shift}, and it has no image")
    next_id = len(ids) + shift + move
    require(0 <= next_id < 2**31, f"`shift` and `move` put the next token at position {next_id}")
    runs = header.get("roles") or [(Role.UNKNOWN, len(ids))]
    are_runs = all(role in tuple(Role) and type(count) is int and count > 0 for role, count in runs)
    are_all = are_runs and sum(count for _, count in runs) == len(ids)
    require(are_all, "its header's `roles` does not give a role for each of the `ids`")
    roles, counts = torch.tensor(runs, dtype=torch.long).unbind(1)
    return Tokens(ids.long(), spans, roles=roles.repeat_interleave(counts).to(torch.uint8))


def _transcript(saved: dict[str, Any] | None) -> Transcript | None:
    if saved is None:
        return None
    messages, tools, read = saved["messages"], saved["tools"], saved["read"]
    are_lists = isinstance(messages, list) and isinstance(tools, list)
    fits = are_lists and isinstance(read, str) and all(isinstance(x, dict) for x in tools)
    require(fits, "its header's `transcript` does not hold messages, tools and a text")
    messages = checked_messages(messages, "its `transcript`", may_be_from_arrow=False)
    return Transcript(messages, tools, read, datetime.fromisoformat(saved["now"]))


def _context(tensors: dict[str, Tensor], header: dict[str, Any]) -> Context:
    tensors |= {alias: tensors[name] for alias, name in header["aliases"].items()}
    tokens = _tokens(tensors.pop("ids"), tensors.pop("spans"), header)
    dtype = getattr(torch, header["model"]["dtype"].removeprefix("torch."))
    layers = {}
    for index, segments in header["segments"].items():
        try:
            layers[int(index)] = layer = tuple(
                _segment(_take(tensors, f"kept.{index}.{number}."), codings, dtype)
                for number, codings in enumerate(segments)
            )
            check_layer(layer, len(tokens), dtype)
        except KeyError as error:
            raise ValueError(f"in layer {index}, {error} is missing") from error
        except ValueError as error:
            raise ValueError(f"in layer {index}, {error}") from error
    states: dict[int, dict[str, Tensor]] = {}
    for key, state in _take(tensors, "state.").items():
        index, name = key.split(".", 1)
        require(state.isfinite().all(), f"`state.{key}` is not finite")
        states.setdefault(int(index), {})[name] = state
    require(layers, "it has no layer")
    stack, of_index = SegmentStack(dict(sorted(layers.items()))), dict[str, Any]()
    if "index" in header:
        of_index = {
            "index": context_file_index.taken(tensors, header["index"], stack),
            "selector_name": header["index"]["selector"],
            "press_settings": header["index"].get("press"),
        }
    require(not tensors, f"its header does not describe `{min(tensors, default='')}`")
    prompt = Prompt(
        tokens,
        header["pending"],
        header["truncated"],
        header["use_chat_template"],
        header["enable_thinking"],
        header.get("opening"),
        header.get("between_turns"),
        QuestionFrame(**header["question_frame"]) if "question_frame" in header else None,
        header.get("chat_template_kwargs") or {},
        _transcript(header.get("transcript")),
    )
    rounding = aging.NO_ROUNDING
    if "answer_rounding" in header:
        rounding = aging.from_json(header["answer_rounding"])
        has_codecs = all(isinstance(x, Codec | None) for x in (rounding.keys, rounding.values))
        require(has_codecs, "its header's `answer_rounding` does not describe codecs")
    elif not header["decoding_press"]:
        rounding = aging.rounding_like(stack, len(tokens), header["bits"])
    return _LoadedContext(
        prompt,
        stack,
        answer_rounding=rounding,
        recurrent_states=states,
        model_rope_offset=header["shift"],
        press_rope_offset=header["move"],
        model=header["model"],
        bits=header["bits"],
        decoding_press_name=header["decoding_press"],
        **of_index,
    )


def _segment(tensors: dict[str, Tensor], sides: dict[str, Any], dtype: torch.dtype) -> Segment:
    codings = {
        side: Coding(
            own["size"],
            dtype,
            None if own["codec"] is None else codec_from_json(own["codec"]),
            _take(tensors, f"{side}.tables."),
            tensors.pop(f"{side}.channels", None),
        )
        for side, own in sides.items()
    }
    lengths = tensors.pop("lengths")
    is_list = lengths.dtype in (torch.int32, torch.int64) and lengths.ndim == 1 and len(lengths) > 0
    require(is_list, f"`lengths` is {form(lengths)}")
    return Segment.of(tensors, lengths.tolist(), codings)


def _take(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Remove the tensors whose names begin so, and return them under the rest of their names."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


class _Stores(NamedTuple):
    """What a model stores. The states are on the meta device."""

    shapes: dict[int, tuple[int, int, int]]  # by layer: KV heads, key size and value size
    dtypes: dict[int, torch.dtype]
    states: RecurrentStates


_KNOWN = WeakKeyDictionary[nn.Module, dict[torch.dtype, _Stores]]()


@dataclass(frozen=True, eq=False)
class _LoadedContext(Context):
    """Whatever reads a context first moves it to the model's devices, so it is checked there.

    A header can name the right model over tensors that are not that model's. A config does not tell
    every shape, so the model is run on two tokens, once, to see what it stores.
    """

    def on_devices_of(self, parts: ModelParts) -> Context:
        known = _KNOWN.setdefault(parts.decoder, {})
        if parts.root.dtype not in known:
            known[parts.root.dtype] = _observed(parts)
        try:
            _check_entries(self, known[parts.root.dtype])
            _check_states(self, known[parts.root.dtype], parts.root.dtype)
            _check_ids(self, parts)
        except ValueError as error:
            raise ValueError(
                f"This saved context does not fit the model: {error}. Compress it again."
            ) from None
        return super().on_devices_of(parts)


@torch.no_grad()
def _observed(parts: ModelParts) -> _Stores:
    layers: list[AttendedLayer] = []
    with (
        lock_of(parts),
        unwatched(parts.root),
        evaluating(modules_in_training(parts.root)),
        torch.autocast(parts.input_device.type, enabled=False),
    ):
        call = ForwardCall(parts, "eager", [RowInput(Row(), [0, 0])], on_layer=layers.append)
        call.fill_cache(None)
    entries = {layer.index: layer.entries for layer in layers if layer.entries is not None}
    states = call.recurrent_states(0)
    return _Stores(
        {i: (k.shape[1], k.shape[2], v.shape[2]) for i, (k, v) in entries.items()},
        {i: keys.dtype for i, (keys, _) in entries.items()},
        {i: {name: x.to("meta") for name, x in own.items()} for i, own in states.items()},
    )


def _check_entries(context: Context, stores: _Stores) -> None:
    layers, wanted = context.stack.layers, sorted(stores.shapes)
    require(list(layers) == wanted, f"it has the layers {list(layers)}, and not {wanted}")
    for index, (first, *_) in layers.items():
        shape = first.heads, *first.sizes
        require(
            shape == stores.shapes[index],
            f"in layer {index}, its KV heads, key size and value size are {shape}, and not "
            f"{stores.shapes[index]}",
        )
    plain = [(i, dtype) for i, own in layers.items() for x in own for dtype in _plain_dtypes(x)]
    under_autocast = {dtype for _, dtype in plain} in ({torch.float16}, {torch.bfloat16})
    for index, dtype in plain:
        own = stores.dtypes[index]
        fits = dtype == own or (under_autocast and own == torch.float32)
        require(fits, f"in layer {index}, it has entries in {dtype}, and not {own}")


def _plain_dtypes(segment: Segment) -> list[torch.dtype]:
    coded = [side for side, coding in segment.codings.items() if coding.codec is not None]
    return [segment.columns[side].dtype for side in SIDES if side not in coded]


def _check_states(context: Context, stores: _Stores, dtype: torch.dtype) -> None:
    """A recurrent layer's kernel decides whether its state is in float32."""
    for index in sorted(context.recurrent_states.keys() | stores.states.keys()):
        saved, own = context.recurrent_states.get(index, {}), stores.states.get(index, {})
        for name in sorted(saved.keys() | own.keys()):
            found, wanted = saved.get(name), own.get(name)
            fits = found is not None and wanted is not None and found.shape == wanted.shape
            require(
                fits and saved[name].dtype in (own[name].dtype, dtype, torch.float32),
                f"`state.{index}.{name}` is {form(found)}, and the model's is {form(wanted)}",
            )


def _check_ids(context: Context, parts: ModelParts) -> None:
    ids, count = context.prompt.tokens.ids, parts.decoder.config.vocab_size
    count = max(count, getattr(parts.root.get_input_embeddings(), "num_embeddings", 0))
    unknown = sorted(set(ids[ids >= count].tolist()).difference(parts.visual_ids))
    require(not unknown, f"it has the token ids {unknown[:3]}, and the model has {count} tokens")
