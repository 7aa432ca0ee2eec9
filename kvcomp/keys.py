"""Keys: digests of what a file, an object, a press and a model are.

Sweeps, the harness's cache and compressed contexts reuse a result only under an equal key. A key
is the same in every process and on every device.

The user's code is keyed as it is loaded, with every value that it reads. A library's code is keyed
by its name and version. What cannot be read, such as a lock, is keyed by the text `unreadable`,
which by default equals no other.
"""

import ast
import copy
import copyreg
import dis
import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import logging
import math
import os
import sys
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface

import kvcomp

log = logging.getLogger(__name__)

# A result's key has their versions, or kvcomp's code. Their own hooks and patches come and go.
_PLATFORM = {"kvcomp", "torch", "transformers", "accelerate", "huggingface_hub", "kernels"}
_PLATFORM |= {"typing_extensions", *sys.stdlib_module_names} - {"__main__"}
_SCALARS = (str, bytes, int, float, complex, type(None), type(...))


def digest(value: Any) -> str:
    """Of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def of_object(item: Any, unreadable: str | None = None) -> str:
    """Of any value, such as a metric or a table, and of the files that it names."""
    return _Walk(unreadable, roots=[item]).key(item)


def of_press(*parts: Any, unreadable: str | None = None) -> str:
    """Of a press, or of the classes and options that make one, and of the folders that it names."""
    return _Walk(unreadable, roots=parts, reads_folders=True).key(parts)


def of_model(
    model: nn.Module, unreadable: str | None = None, reread: bool = True
) -> dict[str, str]:
    """A digest of its `weights`, of any `code` of the user's in it, and of each of its settings.

    Without `reread`, a tensor is read whole only if it shows a sign of change: see `_stamps`.
    """
    return _Walk(unreadable, reread=reread).model(model)


def patches_of_transformers() -> dict[str, Any]:
    """The user's code that a model would run once it is loaded."""
    modelling = [name for name in list(sys.modules) if name.startswith("transformers.models.")]
    return _shared_code(modelling, AttentionInterface())


# By the key that an object was left with: the one that it had before it was used.
_key_before_use: dict[str, str] = {}


@contextmanager
def in_use(key_now: Callable[[], str]) -> Iterator[str]:
    """An object's key. What the block does to the object, such as filling a cache, is no edit."""
    found = key_now()
    key = _key_before_use.get(found, found)
    try:
        yield key
    finally:
        _key_before_use[key_now()] = key


# Files.

_LARGE_FILE = 2**24  # bytes. It takes longer to write than a file's times take to tick.


def of_files(paths: Iterable[Path]) -> str:
    """Of the files' names and whole contents. A process reads an unchanged large file once."""
    found = []
    for path in sorted(paths):
        if path.is_file():
            stat = path.stat()
            read = _file_digest if stat.st_size > _LARGE_FILE else _file_digest.__wrapped__
            found.append([path.name, read(path.resolve(), stat.st_mtime_ns, stat.st_ctime_ns)])
    return digest(found)


@cache
def _file_digest(path: Path, *times: int) -> str:
    found = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_LARGE_FILE):
            found.update(block)
    return found.hexdigest()


@cache  # a process runs the code that it has loaded, whatever happens to the files
def of_kvcomp(*exempt: str, home: Path = Path(__file__).parent) -> str:
    """Of kvcomp's source but for the `exempt` packages, and without comments and layout."""
    files = [x for x in home.rglob("*.py") if not any(home / name in x.parents for name in exempt)]
    key = {x.relative_to(home).as_posix(): _meaning(ast.parse(x.read_bytes())) for x in files}
    if any(kvcomp._IMPORTED_AT < x.stat().st_mtime <= time.time() for x in files):
        log.warning(
            "kvcomp's files have changed since it was imported, so no stored result is reused, "
            "and no other process will reuse these. Restart Python."
        )
        key["imported at"] = kvcomp._IMPORTED_AT
    return digest(key)


def _meaning(node: Any) -> Any:
    """Without docstrings. Empty fields are left out too, as new Pythons add some."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _meaning(value)) for name, value in ast.iter_fields(node)]
        return [type(node).__name__, *(field for field in fields if field[1])]
    if isinstance(node, list):
        return [
            _meaning(x)
            for x in node
            if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))
        ]
    return node


# Tensors.

_WIDTH = 2039  # words of 8 bytes. It is prime, so that no column of a weight lines up with it.
_SMALL_TENSOR = 2**14  # values
_known = WeakIdKeyDictionary()  # by tensor: its stamp and its digest


def stored_tensors(weight: Any) -> Iterator[Tensor]:
    """The weight itself, or the codes and scales inside one that torchao or quanto has made."""
    if is_traceable_wrapper_subclass(weight):
        for name in weight.__tensor_flatten__()[0]:
            yield from stored_tensors(getattr(weight, name))
    else:
        yield weight.detach().as_subclass(Tensor)


def _tensor_digests(tensors: list[Tensor], reread: bool) -> list[str]:
    stamps = _stamps(tensors)
    due = {
        id(x): (x, stamp)
        for x, stamp in zip(tensors, stamps, strict=True)
        if reread or _known.get(x, [None])[0] != stamp
    }
    read = _read([x for x, _ in due.values()], _checksums)
    for (x, stamp), found in zip(due.values(), read, strict=True):
        _known[x] = stamp, found
    return [_known[x][1] for x in tensors]


def _stamps(tensors: list[Tensor]) -> list[Any]:
    """Signs of change. torch counts no write through `.data`, so a sample stands in for those."""
    versions = [None if x.is_inference() else x._version for x in tensors]
    places = [[part.data_ptr() for part in stored_tensors(x)] for x in tensors]
    return list(zip(versions, places, _read(tensors, _sample), strict=True))


def _sample(tensor: Tensor) -> Tensor:
    """All of a small tensor or a vector, and of any other a value in each row and each column."""
    step, columns = 1, tensor.shape[-1] if tensor.ndim else 1
    if tensor.numel() > _SMALL_TENSOR:
        longest = min(columns, tensor.numel() // columns)
        step = next(x for x in range(longest, 0, -1) if math.gcd(x, columns) == 1)
    return _bytes(tensor.reshape(-1)[::step])


def _checksums(tensor: Tensor) -> Tensor:
    """The sums of the rows and of the columns of its words, which wrap alike on every device."""
    data = _bytes(tensor)
    whole = len(data) - len(data) % (8 * _WIDTH)
    if not whole:
        return data
    data = data.clone() if data.storage_offset() % 8 else data
    words = data[:whole].view(torch.int64).view(-1, _WIDTH)
    return torch.cat([_bytes(words.sum(0)), _bytes(words.sum(1)), data[whole:]])


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def _read(tensors: list[Tensor], reduce: Callable[[Tensor], Tensor]) -> list[str]:
    """Each is reduced where it lies, and the results come to the host in one copy per device."""
    hashes = [xxhash.xxh3_128(f"{x.dtype} {list(x.shape)}".encode()) for x in tensors]
    by_device = defaultdict(list)
    for found, tensor in zip(hashes, tensors, strict=True):
        for part in stored_tensors(tensor):
            by_device[part.device].append((found, reduce(part)))
    for reduced in by_device.values():
        on_host = torch.cat([x for _, x in reduced]).cpu().numpy()
        for found, x in reduced:
            found.update(on_host[: len(x)].data)
            on_host = on_host[len(x) :]
    return [found.hexdigest() for found in hashes]


# Objects.

_FOLDER_OPTIONS = ("path", "weights", "folder")
_CACHES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_WRITES_A_FILE = {"write", "write_text", "write_bytes", "dump", "save", "to_csv"}
_READS_A_FILE = {"read", "read_text", "read_bytes", "readlines", "load", "read_csv"}
_LONG_LIST = 1000  # its texts are data, and not the names of files
_METHOD_WRAPPERS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    cached_property: "func",
}


class _Walk:
    """Follows an object to all that it holds or reads."""

    def __init__(
        self,
        unreadable: str | None,
        roots: Iterable[Any] = (),
        reads_folders: bool = False,
        reread: bool = True,
    ) -> None:
        self._unreadable = unreadable or uuid.uuid4().hex
        self._reads_folders, self._reread = reads_folders, reread
        # These count as the user's code, even where they are installed.
        self._own = {"presses", *map(_package_of, roots)} - _PLATFORM
        self._seen: dict[
            int, tuple[Any, str]
        ] = {}  # the item is held, so that its id stays its own
        self._read: set[str] = set()  # the names of the attributes that the user's code may read
        self._written: set[str] = set()

    def key(self, item: Any) -> str:
        if isinstance(item, str | Path) and os.path.isfile(file := os.path.expanduser(item)):
            return digest([str(item), of_files([Path(file)])])
        if type(item) in _SCALARS:
            return repr(item)
        if id(item) not in self._seen:
            self._seen[id(item)] = item, "itself"
            try:
                key = digest(self._content(item))
            except Exception as error:  # reading an object runs its own code
                _warn_of_unreadable(type(item).__name__, str(error))
                key = digest([type(item).__name__, self._unreadable])
            self._seen[id(item)] = item, key
        return self._seen[id(item)][1]

    def _keys(self, *items: Any) -> list[str]:
        return list(map(self.key, items))

    def _content(self, item: Any) -> Any:
        kind = type(item)
        if kind in (list, tuple):
            is_data = len(item) > _LONG_LIST and all(type(x) in _SCALARS for x in item)
            return list(map(repr if is_data else self.key, item))
        if kind in (dict, MappingProxyType):
            folders = self._folders(item) if self._reads_folders else []
            return self._keys(list(item), list(item.values())) + folders
        if kind in (set, frozenset):
            return sorted(map(repr if len(item) > _LONG_LIST else self.key, item))
        if isinstance(item, Tensor):
            return _tensor_digests([item], self._reread)
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return str(item.dtype), item.shape, xxhash.xxh3_128_hexdigest(item.tobytes())
        if isinstance(item, nn.Module):
            return self.model(item)
        if inspect.ismodule(item):
            if not self._is_own(item.__name__):
                return item.__name__, _version(item.__name__)
            return self.key({k: x for k, x in vars(item).items() if not k.startswith("__")})
        if inspect.isclass(item):
            return self._class(item)
        if inspect.isfunction(item):
            return self._function(item)
        if inspect.ismethod(item):
            return self._keys(item.__func__, item.__self__)
        if kind in _METHOD_WRAPPERS:
            return self.key(getattr(item, _METHOD_WRAPPERS[kind]))
        if isinstance(item, partial):
            return self._keys(item.func, item.args, item.keywords)
        if "__wrapped__" in getattr(item, "__dict__", ()):  # as by functools.cache
            return self._keys(kind, item.__wrapped__)
        if isinstance(item, _CACHES) or inspect.ismemberdescriptor(item):
            return kind.__name__
        if isinstance(item, weakref.ref):
            return self.key(item())
        return self._instance(item)

    def _instance(self, item: Any) -> Any:
        """As pickle would take it apart, but for those that pickle differently when equal."""
        kind = type(item)
        if hasattr(kind, "itertuples"):  # a DataFrame
            return self._rows([list(item.columns), *item.itertuples(name=None)])
        if hasattr(kind, "with_format"):  # a datasets.Dataset
            len(item)  # a streamed one may never end
            return self._rows(item.with_format(None))
        if hasattr(kind, "get_vocab") and hasattr(kind, "apply_chat_template"):
            return self._tokenizer(item)
        if hasattr(kind, "_sanitize_parameters"):  # a pipeline
            return self._keys(kind, item.model, item.tokenizer, item._forward_params)
        if hasattr(kind, "to_diff_dict"):  # a config
            return self.key(_settings_of(item))
        reduce = copyreg.dispatch_table.get(kind)
        parts = reduce(item) if reduce else item.__reduce_ex__(4)
        if isinstance(parts, str):  # the name of a global, such as a function written in C
            return parts, _version(str(getattr(item, "__module__", None)))
        make, arguments, state, items, pairs = (*parts, None, None, None)[:5]
        if isinstance(state, dict):
            state = (
                state | getattr(item, "__dict__", {}) if self._is_own(kind.__module__) else state
            )
            state = {
                name: x
                for name, x in state.items()
                if not isinstance(getattr(kind, str(name), None), cached_property)
            }
        return self._keys(kind, make, arguments, state, list(items or ()), list(pairs or ()))

    def _rows(self, rows: Iterable[Any]) -> str:
        found = xxhash.xxh3_128()
        for row in rows:
            found.update(json.dumps(row, default=self.key).encode())
        return found.hexdigest()

    def _tokenizer(self, tokenizer: Any) -> Any:
        if hasattr(tokenizer, "backend_tokenizer"):
            rules = json.loads(tokenizer.backend_tokenizer.to_str())
            del rules["truncation"], rules["padding"]  # each call sets them
        else:
            rules = sorted(tokenizer.get_vocab().items())
        names = ["chat_template", "special_tokens_map", "add_bos_token", "add_eos_token"]
        names += ["split_special_tokens", "clean_up_tokenization_spaces", "truncation_side"]
        settings = [getattr(tokenizer, name, None) for name in names]
        patches = {k: x for k, x in vars(tokenizer).items() if callable(x) and _is_foreign(x)}
        return rules, self._keys(type(tokenizer), settings, patches)

    def _folders(self, options: Mapping[Any, Any]) -> list[str]:
        return [
            of_files(x for x in Path(folder).rglob("*") if not x.name.startswith("."))
            for option, value in options.items()
            if isinstance(option, str) and option.endswith(_FOLDER_OPTIONS)
            for name in (value if isinstance(value, list | tuple) else [value])
            if isinstance(name, str | Path) and os.path.isdir(folder := os.path.expanduser(name))
        ]

    def _is_own(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package in self._own or not _is_library(package)

    def _class(self, kind: type) -> Any:
        if not self._is_own(kind.__module__):
            return kind.__qualname__, _version(kind.__module__), self.key(_patches(kind))
        members = {
            name: x
            for name, x in vars(kind).items()
            if not name.startswith(("__", "_abc_")) or inspect.isfunction(x)
        }
        return kind.__name__, self._keys(kind.__bases__, members)

    def _function(self, function: Any) -> Any:
        code, home = function.__code__, _home_of(function)
        enclosed = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                enclosed[name] = cell.cell_contents
        if not self._is_own(home):
            inside = getattr(function, "__wrapped__", enclosed)
            return home, function.__qualname__, _version(home), self.key(inside)
        last_first = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(last_first, reversed(function.__defaults__ or ()), strict=False))
        values = defaults | (function.__kwdefaults__ or {}), enclosed, vars(function)
        return _code_digest(code), self._keys(*values, self._read_by(function))

    def _read_by(self, function: Any) -> list[Any]:
        """The globals that its code loads, the modules that it imports, and what its texts name."""
        space, found = function.__globals__, []
        steps = [x for code in _nested(function.__code__) for x in _instructions(code)]
        names = {x.argval for x in steps if x.opcode in dis.hasname and "STORE" not in x.opname}
        texts = [x.argval for x in steps if x.opname == "LOAD_CONST" and type(x.argval) is str]
        self._read.update(names, texts)
        self._written.update(x.argval for x in steps if x.opname == "STORE_ATTR")
        for at, step in enumerate(steps):
            later = (steps[x] for x in range(at + 1, len(steps)))
            if step.opname == "LOAD_GLOBAL" and not step.argval.startswith("__"):
                value = space.get(step.argval)
                for attribute in takewhile(lambda x: x.opname in _LOADS_ATTRIBUTE, later):
                    if not (inspect.ismodule(value) and self._is_own(value.__name__)):
                        break
                    value = getattr(value, attribute.argval, None)
                found.append(value)
            elif step.opname == "IMPORT_NAME":
                level, wanted = steps[at - 2].argval, steps[at - 1].argval
                found.append(self._imported(step.argval, space, wanted or (), level))
        if "import_module" in names:
            found += [self._imported(x, space) for x in texts if x.replace(".", "").isidentifier()]
        if names & {"environ", "getenv"}:
            found += map(os.environ.get, texts)
        if "globals" in names:
            found += map(space.get, texts)
        if names & _WRITES_A_FILE and not names & _READS_A_FILE:  # what it logs is no input
            return [repr(x) if isinstance(x, str | Path) else x for x in found]
        if not _home_of(function).startswith("presses."):  # which name files of hub repositories
            places = [x for x in (*found, *texts) if isinstance(x, str | Path) and os.path.isdir(x)]
            places += [".", os.path.dirname(space.get("__file__") or "")]
            files = {
                os.path.abspath(Path(x, name)) for name in texts if "." in name for x in places
            }
            found.append(sorted(of_files([Path(x)]) for x in files if os.path.isfile(x)))
        return found

    def _imported(self, name: str, space: Any, wanted: Iterable[str] = (), level: int = 0) -> Any:
        """The user's module is imported now, as the key must not depend on what has run so far."""
        if not (level or self._is_own(name)):
            return name, _version(name)
        try:
            module = __import__(name, space, None, wanted or ["__name__"], level)  # type: ignore[arg-type]
        except ImportError:  # it is optional, or the code will fail too
            return None
        return [getattr(module, x, None) for x in wanted] or module

    def model(self, model: nn.Module) -> dict[str, str]:
        modules = dict(model.named_modules())
        self._seen |= {id(x): (x, f"module {name}") for name, x in modules.items()}
        state = {(path, k): x for path, own in modules.items() for k, x in _weights(own).items()}
        present = {name: x for name, x in state.items() if not x.is_meta}
        read = zip(present, _tensor_digests(list(present.values()), self._reread), strict=True)
        weights = dict(read)
        self._seen |= {id(x): (x, digest([weights[name]])) for name, x in present.items()}
        weights |= {x: self._offloaded(modules, *x) for x in state.keys() - present.keys()}

        kinds = list(dict.fromkeys(map(type, modules.values())))
        code = _code_in(modules, kinds)
        code |= {
            f"class {i}": x for i, x in enumerate(x for x in kinds if self._is_own(x.__module__))
        }
        if all(name.endswith("hook") and _only_watches(x) for name, x in code.items()):
            code = {}
        found = {"weights": digest(sorted(weights.items()))}
        code_key = self.key(sorted(code.items()))

        settings, mentioned = defaultdict(list), []
        for path, module in modules.items():
            for name, value in _attributes(module).items():
                if code and name in self._read:
                    mentioned.append([path, name, self._setting(name, value)])
                elif name not in self._written and _is_setting(module, name, value):
                    settings[name].append([path, self._setting(name, value)])
        if code:
            found["code"] = digest([code_key, mentioned])
        found["classes"] = digest({path: type(x).__name__ for path, x in modules.items()})
        found["libraries"] = digest(sorted({_version(x.__module__) for x in kinds}))
        found |= {f"attribute {name}": digest(x) for name, x in settings.items()}
        config = getattr(model, "config", None)
        if config is not None and hasattr(config, "to_diff_dict"):
            found |= {f"config {name}": digest(x) for name, x in _settings_of(config).items()}
        return found

    def _setting(self, name: str, value: Any) -> str:
        if name.endswith("inv_freq") and isinstance(value, Tensor):
            value = value.bfloat16()  # it is computed, and its last bits differ between machines
        return repr(value) if type(value) in _SCALARS else self.key(value)

    def _offloaded(self, modules: dict[str, nn.Module], path: str, name: str) -> str:
        """accelerate holds such a weight in the hook of its module, or of one around that."""
        while (held := getattr(vars(modules[path]).get("_hf_hook"), "weights_map", None)) is None:
            if not path:
                _warn_of_unreadable("weight", "it is on the meta device")
                return self._unreadable
            path, _, inner = path.rpartition(".")
            name = f"{inner}.{name}"
        known = _known.setdefault(modules[path], {})
        if self._reread or name not in known:
            [known[name]] = _read([held[name]], _checksums)
        return known[name]


@cache
def _warn_of_unreadable(kind: str, reason: str) -> None:
    log.warning(
        f"Your code reads a {kind}, which cannot be compared ({reason}). So results that another "
        "run has stored with this code are not reused."
    )


# Code.

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_FUNCTIONS = (FunctionType, partial, staticmethod, classmethod)


def _home_of(item: Any) -> str:
    """Where it was written, whatever name it has taken over from a function that it wraps."""
    if inspect.isfunction(item):
        return str(item.__globals__.get("__name__"))
    return str((item if inspect.isclass(item) else type(item)).__module__)


def _package_of(item: Any) -> str:
    return _home_of(_layers_of(item)[-1]).partition(".")[0]


def _layers_of(item: Any) -> list[Any]:
    """A callable, and each one that it passes its call on to."""
    if isinstance(item, partial):
        return _layers_of(item.func)
    if isinstance(item, staticmethod | classmethod) or inspect.ismethod(item):
        return _layers_of(item.__func__)
    wrapped = getattr(item, "__dict__", {}).get("__wrapped__")
    return [item] if wrapped is None else [item, *_layers_of(wrapped)]


def _is_foreign(item: Any, owner: str = "") -> bool:
    """Whether any of it is from neither the platform nor the package of the module `owner`."""
    packages = {_home_of(x).partition(".")[0] for x in _layers_of(item)}
    return bool(packages - _PLATFORM - {owner.partition(".")[0]})


def _is_library(package: str) -> bool:
    if package in _PLATFORM or package == "__main__":  # which may be an installed launcher's
        return package in _PLATFORM
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(x in str(place) for place in places for x in ("site-packages", "dist-packages"))


@cache
def _version(module: str) -> str:
    """Without a build label such as "+cpu", so that another machine can resume."""
    package = module.partition(".")[0]
    if package in _PLATFORM:
        return ""
    try:
        return importlib.metadata.version(package).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:  # it is installed under another name
        return str(getattr(sys.modules.get(package), "__version__", "")).partition("+")[0]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]


@cache
def _code_digest(code: CodeType) -> str:
    """A constant counts where it is loaded, so a docstring does not."""

    def argument(step: dis.Instruction) -> Any:
        if step.opcode not in dis.hasconst:
            return step.arg, step.argrepr
        value = code.co_consts[step.arg or 0]
        if isinstance(value, CodeType):
            return _code_digest(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    steps = [[x.opname, argument(x)] for x in _instructions(code)]
    return digest([steps, code.co_varnames, getattr(code, "co_exceptiontable", b"").hex()])


def _patches(*kinds: type) -> dict[str, Any]:
    """Methods that were set on a library's class from elsewhere, as by `LlamaMLP.forward = ...`."""
    return {
        f"{owner.__name__}.{name}": x
        for owner in dict.fromkeys(base for kind in kinds for base in kind.__mro__)
        for name, x in vars(owner).items()
        if isinstance(x, _FUNCTIONS) and _is_foreign(x, owner.__module__)
    }


# Models.

_IN_EVERY_MODULE = frozenset(vars(nn.Module()))
# Attributes that say where a model came from, or that running it sets.
_NO_SETTINGS = {"name_or_path", "hf_device_map", "warnings_issued", "gradient_checkpointing"}
_NO_SETTINGS |= {"rope_deltas", "generate", "prepare_inputs_for_generation"}
_NO_SETTINGS |= {"_hf_hook", "to", "cuda"}  # accelerate's
_NO_SETTINGS |= {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache"}
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")


def _weights(module: Any) -> dict[str, Tensor]:
    """Not from its `state_dict`, which a quantiser may convert its weights for, or refuse."""
    held = module._parameters | module._buffers
    found = {k: x for k, x in held.items() if k not in module._non_persistent_buffers_set}
    weight: Any = found.get("weight")
    # bitsandbytes holds its scales apart. On a CPU, the first call packs and rounds them anew.
    if (state := getattr(weight, "quant_state", None)) is not None:
        scales = state.absmax
        if getattr(state, "packing_format_for_cpu", False):
            weight, scales = copy.deepcopy(module).state_dict()["weight"], scales.T.flatten()
        found |= {"weight": weight, "scales": scales if state.nested else scales.bfloat16()}
    elif hasattr(weight, "SCB"):
        found["scales"] = module.state.SCB if weight.SCB is None else weight.SCB
    return {name: x for name, x in found.items() if x is not None}


def _code_in(modules: dict[str, nn.Module], kinds: list[type]) -> dict[str, Any]:
    """The hooks, and whatever has been put in the place of the model's own code."""
    configs = (vars(x).get("config") for x in modules.values())
    attention = {str(getattr(x, "_attn_implementation", None)) for x in configs if x is not None}
    found = _shared_code({x.__module__ for x in kinds}, attention, *kinds)
    for path, module in modules.items():
        found |= _hooks(path, module._forward_pre_hooks, module._forward_hooks)
        for name in vars(module).keys() & {"forward", "_old_forward", "_hf_hook"}:
            if _is_foreign(vars(module)[name], type(module).__module__):
                found[f"{path} {name} of its own"] = vars(module)[name]
    return found


def _hooks(place: str, before: Mapping[int, Any], after: Mapping[int, Any]) -> dict[str, Any]:
    return {
        f"{place} {when} {number:04} hook": hook
        for when, hooks in (("before", before), ("after", after))
        if hooks
        for number, hook in enumerate(filter(_is_foreign, hooks.values()))
    }


def _shared_code(modules: Iterable[str], attention: Iterable[str], *kinds: type) -> dict[str, Any]:
    """Hooks on every module, attention functions, and what was replaced in modelling files."""
    held, registered = nn.modules.module, AttentionInterface()
    found = _hooks("every module", held._global_forward_pre_hooks, held._global_forward_hooks)
    found |= {f"{x} attention": registered[x] for x in attention if x in registered}
    for module in sorted(x for x in modules if ".modeling_" in x and x in sys.modules):
        for name, item in vars(sys.modules[module]).items():
            is_layer = isinstance(item, type) and issubclass(item, nn.Module)
            if is_layer and item.__module__ == module:
                kinds += (item,)
            elif (
                (is_layer or isinstance(item, _FUNCTIONS))
                and _is_foreign(item, module)
                # The file itself imports kernels, on the machines that have them.
                and (not _is_library(_package_of(item)) or name in _defined_in(module))
            ):
                found[f"{module}.{name}"] = item
    return {name: x for name, x in found.items() if _is_foreign(x)} | _patches(*kinds)


@cache
def _defined_in(module: str) -> set[str]:
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {x.name for x in body if isinstance(x, ast.FunctionDef | ast.ClassDef)}


def _attributes(module: nn.Module) -> dict[str, Any]:
    """All that it holds beside its weights and modules, but for what running it sets."""
    own = vars(module)
    found = {name: own[name] for name in sorted(own.keys() - _IN_EVERY_MODULE - _NO_SETTINGS)}
    found |= {
        name: module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)
    }
    if "_old_forward" in own:  # accelerate has wrapped it
        del found["forward"], found["_old_forward"]
    if "original_max_seq_len" in own:  # some kinds of RoPE follow the length of the last call
        follows = any(x in str(own.get("rope_type")) for x in ("dynamic", "longrope"))
        changing = ("inv_freq", "max_seq_len_cached") if follows else ()
        found = {k: x for k, x in found.items() if "original" in k or not k.endswith(changing)}
    return found


def _is_setting(module: nn.Module, name: str, value: Any) -> bool:
    """Such as a scale. A quantiser's layers also hold what they found out about the machine."""
    if name.startswith("_") and name not in _ADAPTER_SWITCHES:
        return False
    inside = value.values() if isinstance(value, dict) else [value]
    if any(isinstance(x, Tensor | np.ndarray) for x in inside) or inspect.isroutine(value):
        return True
    package = type(module).__module__.partition(".")[0]
    is_known = package in ("torch", "transformers", "peft") or not _is_library(package)
    return (is_known and _is_plain(value)) or (callable(value) and _is_foreign(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_SCALARS, Tensor, np.ndarray, np.generic))


def _settings_of(config: Any) -> dict[str, Any]:
    def kept(settings: dict[Any, Any]) -> dict[str, Any]:
        return {name: x for name, x in settings.items() if name not in _NO_SETTINGS}

    return json.loads(json.dumps(config.to_dict(), default=of_object), object_hook=kept)


# Hooks that only watch.

_LOADS_ONE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
_WRITES = ("INPLACE", "STORE_ATTR", "STORE_SLICE", "STORE_GLOBAL", "DELETE", "IMPORT")
_SIZES = ("shape", "size", "numel", "ndim", "dtype", "device", "layer_idx")
_READS = (*_SIZES, "append", "get", "items", "logits", "last_hidden_state")
_HARMLESS = (len, tuple, list, int, float, str, isinstance, print, type, min, max, torch, Tensor)


def _only_watches(hook: Any) -> bool:
    """Whether a hook plainly changes nothing: it counts or times calls, or notes what it sees.

    What such a hook reads changes with every call, so a key that held it would never match.
    """
    [function, *wrapped] = _layers_of(hook)
    if wrapped or not inspect.isfunction(function) or function.__code__.co_cellvars:
        return False
    code, variables = function.__code__, inspect.getclosurevars(function)
    steps, owner = _instructions(code), getattr(hook, "__self__", None)
    held = {k: x for k, x in getattr(owner, "__dict__", {}).items() if k in code.co_names}
    values = {**held, **variables.builtins, **variables.globals, **variables.nonlocals}
    notes = {name for name, x in values.items() if isinstance(x, list | dict | set)}
    arguments = list(inspect.signature(function).parameters)[owner is not None :]

    def loads_notes(at: int) -> bool:
        return steps[at].argval in notes and not steps[at].opname.endswith(("FAST", "CONST"))

    def returns_nothing(at: int, step: dis.Instruction) -> bool:
        if step.opname != "RETURN_VALUE":
            return step.opname != "RETURN_CONST" or step.argval is None
        first = next(i for i, x in enumerate(steps) if x.opname.startswith("LOAD"))
        is_one_call = code.co_name == "<lambda>" and not any("JUMP" in x.opname for x in steps)
        if is_one_call and "CALL" in steps[at - 1].opname and loads_notes(first):
            return steps[first + 1].argval in ("append", "extend", "add", "update")
        is_none = steps[at - 1].opname == "LOAD_CONST" and steps[at - 1].argval is None
        return is_none and not step.is_jump_target

    def takes_only_sizes(at: int, step: dis.Instruction) -> bool:
        loaded = step.argval if isinstance(step.argval, tuple) else [step.argval]
        if "LOAD_FAST" not in step.opname or not any(x in arguments for x in loaded):
            return True
        use = next(x for x in steps[at + 1 :] if x.opname not in ("LOAD_CONST", "BINARY_SUBSCR"))
        return use.opname in _LOADS_ATTRIBUTE and use.argval in _SIZES

    def writes_only_notes(at: int, step: dis.Instruction) -> bool:
        name, value = step.argval, values.get(str(step.argval))
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            is_error = isinstance(value, type) and issubclass(value, BaseException)
            is_value = name in notes or isinstance(value, _SCALARS)
            return is_value or is_error or any(value is x for x in _HARMLESS)
        if step.opname in _LOADS_ATTRIBUTE:
            is_pure = name in _READS or (hasattr(Tensor, name) and not name.endswith("_"))
            return is_pure or name in notes or loads_notes(at - 1)
        if step.opname == "STORE_SUBSCR":
            index = at - 1 - (steps[at - 1].opname == "LOAD_ATTR")
            return steps[index].opname in _LOADS_ONE and loads_notes(index - 1)
        in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        return not (in_place or step.opname.startswith(_WRITES))

    def always(check: Callable[[int, dis.Instruction], bool]) -> bool:
        return all(check(at, step) for at, step in enumerate(steps))

    only_counts = always(takes_only_sizes) and not _reaches_a_model(values, {})
    has_inner_code = len(list(_nested(code))) > 1
    only_notes = (
        always(writes_only_notes) and not has_inner_code and "'out'" not in repr(code.co_consts)
    )
    return always(returns_nothing) and (only_counts or only_notes)


def _reaches_a_model(item: Any, seen: dict[int, Any]) -> bool:
    if isinstance(item, nn.Module | Tensor) or hasattr(item, "to_diff_dict"):
        return True
    if id(item) in seen or isinstance(item, _SCALARS):
        return False
    seen[id(item)] = item
    if isinstance(item, dict | list | tuple | set):
        inside = list(item.values() if isinstance(item, dict) else item)
    elif inspect.isfunction(item):
        inside = [*inspect.getclosurevars(item)[:2], item.__defaults__]
    elif inspect.ismodule(item) and _is_library(item.__name__.partition(".")[0]):
        inside = []
    else:
        inside = [
            getattr(item, x, None) for x in ("__dict__", "__self__", "__func__", "func", "args")
        ]
    return any(_reaches_a_model(x, seen) for x in inside)
