"""`benchmark=my_module.MyBenchmark`: an import path where Hydra expects a config's name."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.core.config_store import ConfigStore

_IMPORT_PATH = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+", re.ASCII)


@contextmanager
def benchmarks_by_import_path(words: Sequence[str]) -> Iterator[None]:
    """Within the block, each such path has a config. A file of the same name comes before it."""
    axes = (word.removeprefix("benchmark=") for word in words if word.startswith("benchmark="))
    names = {name.strip() for axis in axes for name in axis.split(",")}
    paths = [x for x in names if _IMPORT_PATH.fullmatch(x) and not x.endswith((".yaml", ".yml"))]
    store = ConfigStore.instance()
    for path in paths:
        store.store(path, {"_target_": path}, group="benchmark")
    try:
        yield
    finally:
        for path in paths:
            del store.repo["benchmark"][f"{path}.yaml"]
