"""A job's model: what is known without its weights, the weights when needed, and its device."""

import functools
import gc
import getpass
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from filelock import BaseFileLock, FileLock, Timeout
from jinja2 import TemplateError
from torch import nn

from kvcomp.attention.backend import check_backend
from kvcomp.errors import UnsupportedError
from kvcomp.evaluation.sweep.options import ModelOptions
from kvcomp.integrations.pipeline.pipeline import TASK, KVPressPipeline
from kvcomp.keys import digest, of_files
from kvcomp.model.chat import ChatTemplate, in_standard_form
from kvcomp.model.config import position_limit
from kvcomp.model.identity import weights_key
from kvcomp.model.parts import ModelParts
from kvcomp.model.peft_adapters import (
    SavedAdapter,
    active_configs,
    check_runs_in_engine,
    virtual_token_count,
)
from kvcomp.model.replies import check_reads_calls, response_template_of

_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_NOT_KEYED = {"device", "cuda_graphs"}
_TEMPLATES = {"chat_template", "response_template"}
# The last pipeline that this process loaded, for its next job.
_last_loaded: dict[str, KVPressPipeline] = {}


def model_of(options: ModelOptions, workers: int, loaded: "LoadedModel | None") -> "Model":
    check_backend(options.backend)
    return Model(options, workers) if loaded is None else _GivenModel(options, loaded)


def unload(now: bool = False) -> None:
    """Collecting is slow, so on a CPU it is left for later, unless another model needs the room."""
    if _last_loaded:
        _last_loaded.clear()
        if now or torch.cuda.is_initialized():
            free_memory()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Model:
    """One that the options name. A job with nothing left to compute never loads its weights."""

    def __init__(self, options: ModelOptions, workers: int = 1) -> None:
        self._options, self._workers = options, workers
        self._name = os.path.expanduser(options.name)
        self._kwargs = dict(options.kwargs)
        self._source = {
            "revision": options.revision,
            "trust_remote_code": self._kwargs.pop("trust_remote_code", False),
        }
        self.device = _choose_device(options.device)
        self._dtype = _choose_dtype(options.dtype, self.device)
        try:
            self._read_files()
            self._set_templates()
        except (OSError, ValueError, ImportError, UnsupportedError) as error:
            raise ValueError(f"model.name={options.name} cannot be loaded. {error}") from error

    def _read_files(self) -> None:
        if self._name.startswith((".", os.sep)) and not os.path.isdir(self._name):
            raise FileNotFoundError("There is no such folder.")
        adapter = SavedAdapter.find(self._name, self._source | self._kwargs)
        adapter_configs = [] if adapter is None else [adapter.config]
        check_runs_in_engine(adapter_configs)
        self._virtual_tokens = sum(map(virtual_token_count, adapter_configs))
        self._is_adapter = adapter is not None and not adapter.holds_its_base
        self._own_processor = self._name if adapter and adapter.has_processor else None
        if adapter is not None and self._is_adapter:
            self._read_adapter(adapter)
            return
        self._fingerprint = _fingerprint_of(
            self._name, self._source["revision"], self._kwargs.get("subfolder")
        )
        self._architecture = transformers.AutoConfig.from_pretrained(
            self._name, **self._source, **self._kwargs
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, **self._source)

    def _read_adapter(self, adapter: SavedAdapter) -> None:
        """Results are keyed by the adapter and by its base, so that a change of either shows."""
        trusted, revision = self._source["trust_remote_code"], adapter.config.revision
        self._architecture = adapter.base_config(trusted)
        self._architecture.update(  # as `from_pretrained` does, for a longer RoPE and the like
            {key: x for key, x in self._kwargs.items() if hasattr(self._architecture, key)}
        )
        own = self._source["revision"], self._kwargs.get("subfolder"), "adapter_config.json"
        self._fingerprint = digest(
            [_fingerprint_of(self._name, *own), _fingerprint_of(adapter.base, revision)]
        )
        self.tokenizer = adapter.own_tokenizer(trusted)
        if self.tokenizer is None:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                adapter.base, revision=revision, trust_remote_code=trusted
            )

    def _set_templates(self) -> None:
        for name, template in self._templates.items():
            if in_standard_form(self.tokenizer) is not self.tokenizer:
                raise ValueError(f"Its tokenizer is mistral-common's, which takes no model.{name}.")
            setattr(self.tokenizer, name, template)
        try:
            if "chat_template" in self._templates:
                ChatTemplate(self.tokenizer).before_reply()
        except TemplateError as error:
            raise ValueError(f"model.chat_template fails. {error}") from error
        if "response_template" in self._templates:
            self.tokenizer.parse_response("", prefix="")  # which checks the template

    @property
    def _templates(self) -> dict[str, Any]:
        """Those that the options give in place of the tokenizer's own."""
        return self._options.model_dump(include=_TEMPLATES, exclude_none=True)

    @property
    def max_length(self) -> int | None:
        """The positions that a prompt and its answer may take."""
        limit = position_limit(self._architecture.get_text_config())
        return None if limit is None else limit - self._virtual_tokens

    def check_reads_calls(self) -> None:
        try:
            check_reads_calls(response_template_of(self.tokenizer, self._architecture))
        except UnsupportedError as error:
            raise ValueError(f"{error} In a sweep, that is model.response_template.") from None

    def describe(self) -> dict[str, Any]:
        """What results depend on. Where and how it runs is left out, so that any run can resume."""
        config = self._options.model_dump(exclude=_NOT_KEYED | _TEMPLATES)
        config |= {name: digest(x)[:8] for name, x in self._templates.items()}  # tables show these
        if not config["chat_template_kwargs"]:
            del config["chat_template_kwargs"]
        return config | {"dtype": self._dtype, "fingerprint": self._fingerprint}

    def pipeline(self) -> KVPressPipeline:
        key = repr([self.describe(), self.device])
        if key not in _last_loaded:
            unload(now=True)
            _last_loaded[key] = self._load()
        return _last_loaded[key]

    def devices(self) -> set[torch.device]:
        """Under a `device_map`, the weights may lie on several."""
        return {weights.device for weights in self.pipeline().model.parameters()}

    def _load(self) -> Any:
        kwargs = dict(self._kwargs)
        device_map = kwargs.pop("device_map", None)
        if device_map in _AUTOMATIC_MAPS and "max_memory" not in kwargs:
            kwargs["max_memory"] = _memory_to_map(self._options.device, self.device, self._workers)
        pipe = transformers.pipeline(  # type: ignore[call-overload]
            TASK,
            model=self._name,
            # Left to itself, `pipeline` would look for the base at the adapter's revision.
            config=self._architecture if self._is_adapter else None,
            tokenizer=self.tokenizer,
            processor=self._own_processor,
            dtype=getattr(torch, self._dtype),
            model_kwargs=kwargs,
            **({"device_map": device_map} if device_map else {"device": self.device}),
            **self._source,
        )
        if self._options.chat_template and getattr(pipe.processor, "chat_template", None):
            pipe.processor.chat_template = self._options.chat_template  # it comes first
        return pipe


def _fingerprint_of(
    name: str, revision: str | None, subfolder: str | None = None, file: str = "config.json"
) -> str:
    """The commit of a hub repository that has this `file`, or a digest of a folder's files."""
    if os.path.isdir(name):
        folders = {Path(name), Path(name, subfolder or "")}
        files = (x for folder in folders for x in folder.iterdir())
        return of_files(x for x in files if not x.name.startswith((".", "optimizer.")))
    path = transformers.utils.cached_file(name, file, revision=revision, subfolder=subfolder or "")
    return Path(str(path)).parents[len(Path(subfolder or "").parts)].name


class LoadedModel:
    """One that the caller of `run_sweep` has loaded, and may have changed in any way."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        """`model` may be a pipeline. It is neither moved nor changed."""
        processor = None
        if isinstance(model, transformers.Pipeline):
            _check_has_no_defaults(model)
            tokenizer = model.tokenizer if tokenizer is None else tokenizer
            model, processor = model.model, model.processor
        if not isinstance(model, nn.Module):
            hint = ' For a name or a folder, give "model.name=...".' * isinstance(model, str)
            raise TypeError(
                f"model must be a loaded model or a pipeline; got {type(model).__name__}.{hint}"
            )
        self.parts = parts = ModelParts.of(model)
        self.name = parts.root.name_or_path or type(parts.root).__name__
        self.tokenizer = _tokenizer_of(parts.root) if tokenizer is None else tokenizer
        if not hasattr(self.tokenizer, "get_vocab"):
            raise TypeError(f"tokenizer must be a tokenizer; got {type(self.tokenizer).__name__}.")
        is_spread = getattr(model, "hf_device_map", None) is not None
        self.pipeline = KVPressPipeline(
            model,
            tokenizer=self.tokenizer,
            processor=processor,
            device=None if is_spread else parts.input_device,
        )
        self.fingerprint = weights_key(parts)


def _tokenizer_of(model: Any) -> Any:
    if not model.name_or_path:
        raise ValueError(
            "This model was not loaded by a name, so give its tokenizer as tokenizer=."
        )
    try:
        return transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"No tokenizer was found at {model.name_or_path}, so give it as tokenizer=. {error}"
        ) from error


def _check_has_no_defaults(pipeline: Any) -> None:
    if isinstance(pipeline, KVPressPipeline) and pipeline._forward_params:
        raise ValueError(
            f"This pipeline was made with {', '.join(pipeline._forward_params)}, which a sweep "
            "would not use. Give model=pipe.model and tokenizer=pipe.tokenizer, and set the rest "
            "as the sweep's options."
        )


class _GivenModel(Model):
    """A `LoadedModel`, as a job uses it."""

    def __init__(self, options: ModelOptions, loaded: LoadedModel) -> None:
        self._options, self._pipeline = options, loaded.pipeline
        self._fingerprint, self._architecture = loaded.fingerprint, loaded.parts.root.config
        self._dtype = str(loaded.parts.root.dtype).removeprefix("torch.")
        self._virtual_tokens = sum(map(virtual_token_count, active_configs(loaded.parts)))
        self.tokenizer, self.device = loaded.tokenizer, loaded.parts.input_device

    def pipeline(self) -> KVPressPipeline:
        return self._pipeline


def _choose_device(name: str | int) -> torch.device:
    """With `auto`, each worker on a machine gets a GPU of its own."""
    if name == "auto":
        has_gpu = torch.cuda.is_available()
        return torch.device("cuda", _own_gpu(0)[0]) if has_gpu else torch.device("cpu")
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"model.device={name} cannot be used here: {error}") from None
    return device


def _choose_dtype(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device)[0] >= 8 else "float16"


def _memory_to_map(
    name: str | int, device: torch.device, workers: int
) -> dict[int | str, int] | None:
    """`max_memory` for an automatic `device_map`, which would otherwise take every visible GPU."""
    if name == "auto" and device.type == "cuda" and workers > 1:
        share = max(1, torch.cuda.device_count() // workers)
        gpus = [_own_gpu(number)[0] for number in range(share)]
    elif name != "auto" and device.type == "cuda" and device.index is not None:
        gpus = [device.index]
    elif name == "cpu":
        gpus = []
    else:
        return None
    free: dict[int | str, int] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    return free | {"cpu": psutil.virtual_memory().available // workers}


def _claim(gpus: list[str], folder: Path) -> tuple[int, BaseFileLock]:
    """The index of a GPU with the fewest claims, and the lock that holds this one.

    The system frees a lock when its process ends, however that happens.
    """
    folder.mkdir(exist_ok=True)
    for turn in itertools.count():
        for index, gpu in enumerate(gpus):
            lock = FileLock(folder / f"{gpu}-{turn}.lock", blocking=False, thread_local=False)
            try:
                lock.acquire()
            except Timeout:
                continue
            return index, lock
    raise AssertionError("unreachable")


@functools.cache  # for the life of the process
def _own_gpu(number: int) -> tuple[int, BaseFileLock]:
    """This process's first claim, its second, and so on."""
    # By UUID, as an index means another GPU under another CUDA_VISIBLE_DEVICES.
    gpus = [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]
    return _claim(gpus, Path(tempfile.gettempdir()) / f"kvcomp-gpus-{_user()}")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unnamed"
