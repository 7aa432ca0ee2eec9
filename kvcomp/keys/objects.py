"""Following an object to all that it holds or reads."""

import copyreg
import dis
import inspect
import json
import logging
import os
import re
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import xxhash
from torch import Tensor, nn

from kvcomp.keys.code import (
    LOADS_ATTRIBUTE,
    PLATFORM,
    SCALARS,
    code_digest,
    home_of,
    instructions,
    is_foreign,
    is_library,
    nested,
    only_watches,
    package_of,
    patches_of,
    version_of,
)
from kvcomp.keys.digests import digest, of_files, of_tensors
from kvcomp.keys.models import NO_SETTINGS, attributes_of, code_in, is_setting, weights_of

log = logging.getLogger(__name__)

_FOLDER_OPTIONS = ("path", "weights", "folder")
_CACHES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_WRITES_A_FILE = {"write", "write_text", "write_bytes", "dump", "save", "to_csv"}
_READS_A_FILE = re.compile("read|load|from_?file|safe_open")
_LONG_LIST = 1000  # its texts are data, and not the names of files
_METHOD_WRAPPERS: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    cached_property: "func",
}


def of_object(item: Any, unreadable: str | None = None) -> str:
    """Of any value, such as a metric or a table, and of the files that it names."""
    return _Walk(unreadable, roots=[item]).whole_key(item)


def of_press(*parts: Any, unreadable: str | None = None) -> str:
    """Of a press, or of the classes and options that make one, and of the folders that it names."""
    return _Walk(unreadable, roots=parts, reads_folders=True).whole_key(parts)


def of_model(model: nn.Module, unreadable: str | None = None) -> dict[str, str]:
    """A digest of its `weights`, of any `code` of the user's in it, and of each of its settings."""
    return _Walk(unreadable).model(model)


# By the key that an object was left with: the one that it had before it was used.
_key_before_use: dict[str, str] = {}


@contextmanager
def in_use(key_now: Callable[[], str]) -> Iterator[str]:
    """An object's key. What the block does to the object, such as filling a cache, is no edit.

    A change to a file is one, as another process may have made it.
    """
    found = key_now()
    key = _key_before_use.get(found, found)
    try:
        yield key
    finally:
        if (after := key_now()).partition("-")[2] == found.partition("-")[2]:
            _key_before_use[after] = key


class _Walk:
    def __init__(
        self,
        unreadable: str | None,
        roots: Iterable[Any] = (),
        reads_folders: bool = False,
    ) -> None:
        self._unreadable = unreadable or uuid.uuid4().hex
        self._reads_folders = reads_folders
        # These count as the user's code, even where they are installed.
        self._own = {"presses", *map(package_of, roots)} - PLATFORM
        # Each item is held, so that its id stays its own.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._read: set[str] = set()  # the names of the attributes that the user's code may read
        self._written: set[str] = set()
        self._files: set[str] = set()

    def whole_key(self, item: Any) -> str:
        """Its key, and after a hyphen that of its files alone."""
        return f"{self.key(item)}-{digest(sorted(self._files))}"

    def _of_files(self, paths: Iterable[Path]) -> str:
        self._files.add(found := of_files(paths))
        return found

    def key(self, item: Any) -> str:
        if isinstance(item, str | Path) and os.path.isfile(file := os.path.expanduser(item)):
            return digest([str(item), self._of_files([Path(file)])])
        if type(item) in SCALARS:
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
            is_data = len(item) > _LONG_LIST and all(type(x) in SCALARS for x in item)
            return list(map(repr if is_data else self.key, item))
        if kind in (dict, MappingProxyType):
            folders = self._folders(item) if self._reads_folders else []
            return self._keys(list(item), list(item.values())) + folders
        if kind in (set, frozenset):
            return sorted(map(repr if len(item) > _LONG_LIST else self.key, item))
        if isinstance(item, Tensor):
            return of_tensors([item])
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return str(item.dtype), item.shape, xxhash.xxh3_128_hexdigest(item.tobytes())
        if isinstance(item, nn.Module):
            return self.model(item)
        if inspect.ismodule(item):
            if not self._is_own(item.__name__):
                return item.__name__, version_of(item.__name__)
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
        if "__wrapped__" in getattr(item, "__dict__", ()) and not self._is_own(kind.__module__):
            return self._keys(kind, item.__wrapped__)  # as by functools.cache
        if kind.__module__.startswith("triton.") and hasattr(item, "fn"):  # it holds locks
            return self._keys(kind, item.fn)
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
            return parts, version_of(str(getattr(item, "__module__", None)))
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
        patches = {k: x for k, x in vars(tokenizer).items() if callable(x) and is_foreign(x)}
        return rules, self._keys(type(tokenizer), settings, patches)

    def _folders(self, options: Mapping[Any, Any]) -> list[str]:
        return [
            self._of_files(x for x in Path(folder).rglob("*") if not x.name.startswith("."))
            for option, value in options.items()
            if isinstance(option, str) and option.endswith(_FOLDER_OPTIONS)
            for name in (value if isinstance(value, list | tuple) else [value])
            if isinstance(name, str | Path) and os.path.isdir(folder := os.path.expanduser(name))
        ]

    def _is_own(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package in self._own or not is_library(package)

    def _class(self, kind: type) -> Any:
        if not self._is_own(kind.__module__):
            return kind.__qualname__, version_of(kind.__module__), self.key(patches_of(kind))
        members = {
            name: x
            for name, x in vars(kind).items()
            if not name.startswith(("__", "_abc_")) or inspect.isfunction(x)
        }
        return kind.__name__, self._keys(kind.__bases__, members)

    def _function(self, function: Any) -> Any:
        code, home = function.__code__, home_of(function)
        enclosed = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                enclosed[name] = cell.cell_contents
        if not self._is_own(home):
            inside = getattr(function, "__wrapped__", enclosed)
            return home, function.__qualname__, version_of(home), self.key(inside)
        last_first = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(last_first, reversed(function.__defaults__ or ()), strict=False))
        values = defaults | (function.__kwdefaults__ or {}), enclosed, vars(function)
        return code_digest(code), self._keys(*values, self._read_by(function))

    def _read_by(self, function: Any) -> list[Any]:
        """The globals that its code loads, the modules that it imports, and what its texts name."""
        space, found = function.__globals__, []
        steps = [x for code in nested(function.__code__) for x in instructions(code)]
        names = {x.argval for x in steps if x.opcode in dis.hasname and "STORE" not in x.opname}
        texts = [x.argval for x in steps if x.opname == "LOAD_CONST" and type(x.argval) is str]
        self._read.update(names, texts)
        self._written.update(x.argval for x in steps if x.opname == "STORE_ATTR")
        for at, step in enumerate(steps):
            later = (steps[x] for x in range(at + 1, len(steps)))
            if step.opname == "LOAD_GLOBAL" and not step.argval.startswith("__"):
                value = space.get(step.argval)
                for attribute in takewhile(lambda x: x.opname in LOADS_ATTRIBUTE, later):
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
        if names & _WRITES_A_FILE and not any(map(_READS_A_FILE.search, names)):
            # What it logs is no input.
            return [repr(x) if isinstance(x, str | Path) else x for x in found]
        if not home_of(function).startswith("presses."):  # which name files of hub repositories
            places = [x for x in (*found, *texts) if isinstance(x, str | Path) and os.path.isdir(x)]
            places += [".", os.path.dirname(space.get("__file__") or "")]
            files = {
                os.path.abspath(Path(x, name)) for name in texts if "." in name for x in places
            }
            found.append(sorted(self._of_files([Path(x)]) for x in files if os.path.isfile(x)))
        return found

    def _imported(self, name: str, space: Any, wanted: Iterable[str] = (), level: int = 0) -> Any:
        """The user's module is imported now, as the key must not depend on what has run so far."""
        if not (level or self._is_own(name)):
            return name, version_of(name)
        try:
            module = __import__(name, space, None, wanted or ["__name__"], level)  # type: ignore[arg-type]
        except ImportError:  # it is optional, or the code will fail too
            return None
        return [getattr(module, x, None) for x in wanted] or module

    def model(self, model: nn.Module) -> dict[str, str]:
        modules = dict(model.named_modules())
        self._seen |= {id(x): (x, f"module {name}") for name, x in modules.items()}
        state = {(path, k): x for path, own in modules.items() for k, x in weights_of(own).items()}
        present = {name: x for name, x in state.items() if not x.is_meta}
        weights = dict(zip(present, of_tensors(list(present.values())), strict=True))
        self._seen |= {id(x): (x, digest([weights[name]])) for name, x in present.items()}
        weights |= {x: self._offloaded(modules, *x) for x in state.keys() - present.keys()}

        kinds = list(dict.fromkeys(map(type, modules.values())))
        code = code_in(modules, kinds)
        code |= {
            f"class {i}": x for i, x in enumerate(x for x in kinds if self._is_own(x.__module__))
        }
        if all(name.endswith("hook") and only_watches(x) for name, x in code.items()):
            code = {}
        found = {"weights": digest(sorted(weights.items()))}
        code_key = self.key(sorted(code.items()))

        settings, mentioned = defaultdict(list), []
        for path, module in modules.items():
            for name, value in attributes_of(module).items():
                if code and name in self._read:
                    mentioned.append([path, name, self._setting(name, value)])
                elif name not in self._written and is_setting(module, name, value):
                    place = f"attribute {name} of {type(module).__name__}"
                    settings[place].append([path, self._setting(name, value)])
        if code:
            found["code"] = digest([code_key, mentioned])
        found["classes"] = digest({path: type(x).__name__ for path, x in modules.items()})
        found["libraries"] = digest(sorted({version_of(x.__module__) for x in kinds}))
        found |= {name: digest(x) for name, x in settings.items()}
        config = getattr(model, "config", None)
        if config is not None and hasattr(config, "to_diff_dict"):
            found |= _by_option("config ", _settings_of(config))
        return found

    def _setting(self, name: str, value: Any) -> str:
        if name.endswith("inv_freq") and isinstance(value, Tensor):
            # It is computed, so its last bits differ between machines. `model.to` may round it.
            value = value.bfloat16(), str(value.dtype)
        return repr(value) if type(value) in SCALARS else self.key(value)

    def _offloaded(self, modules: dict[str, nn.Module], path: str, name: str) -> str:
        """accelerate holds such a weight in the hook of its module, or of one around that."""
        while (held := getattr(vars(modules[path]).get("_hf_hook"), "weights_map", None)) is None:
            if not path:
                _warn_of_unreadable("weight", "it is on the meta device")
                return self._unreadable
            path, _, inner = path.rpartition(".")
            name = f"{inner}.{name}"
        return of_tensors([held[name]])[0]


@cache
def _warn_of_unreadable(kind: str, reason: str) -> None:
    log.warning(
        f"Your code reads a {kind}, which cannot be compared ({reason}). So results that another "
        "run has stored with this code are not reused."
    )


def _settings_of(config: Any) -> dict[str, Any]:
    def kept(settings: dict[Any, Any]) -> dict[str, Any]:
        return {name: x for name, x in settings.items() if name not in NO_SETTINGS}

    return json.loads(json.dumps(config.to_dict(), default=of_object), object_hook=kept)


def _by_option(prefix: str, settings: dict[str, Any]) -> dict[str, str]:
    """A digest for each, also inside a nested config, which a new version may add options to."""
    found: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("_config"):
            found |= _by_option(f"{prefix}{name}.", value)
        else:
            found[prefix + name] = digest(value)
    return found
