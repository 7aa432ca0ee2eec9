"""Keys for results: digests of everything that could change them."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvcomp.evaluation.benchmark import Benchmark, Sample
from kvcomp.evaluation.benchmarks.user_data import UserData
from kvcomp.evaluation.results.labels import flatten
from kvcomp.evaluation.sweep.build import targets
from kvcomp.evaluation.sweep.code_keys import kvcomp_code, press_code
from kvcomp.evaluation.sweep.content_keys import code_in_files, fingerprint
from kvcomp.evaluation.sweep.plan import Job, PressSpec, Setting
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.text_files import uncompressed_name

_LIBRARIES = ("torch", "transformers")
_LATER_FIELDS = ("messages", "tools", "choices", "continuation", "streamed_chunk_size")
# With any of these, a cell gives the same answer to the same sample.
_CHANGE_NO_ANSWER = ("metric", "metric_fingerprint", "benchmark_fingerprint")
_BLOCK = 1 << 16
_SAMPLED_BLOCKS = 1024


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def sample_digest(sample: Sample) -> str:
    """A field that came after the first release counts only if it is set, so old keys hold."""
    fields = asdict(sample)
    return digest({name: x for name, x in fields.items() if x or name not in _LATER_FIELDS})


def describe_setting(
    job: Job, model: dict[str, Any], benchmark: Benchmark, scorer: Scorer
) -> dict[str, Any]:
    """What a job's results depend on, but for the press and the sample.

    The limit, the shards and the caps on a batch decide only which rows are computed, and where.
    """
    setting = job.setting
    # These count only if they are set, so that older keys hold.
    later: dict[str, Any] = {"system_prompt": setting.system_prompt, "tools": setting.tools}
    later |= job.own_keys
    if (code := scorer.own_code) is not None:
        later["metric"] = scorer.name
        # A file may have been edited while the job was in a cluster's queue.
        files = code_in_files([str(getattr(code, "__module__", None))])
        later["metric_fingerprint"] = fingerprint([later["metric_fingerprint"], files])
    return {
        **{name: value for name, value in later.items() if value is not None},
        "model": model,
        "benchmark": _benchmark_config(setting, benchmark),
        "benchmark_version": benchmark.version,
        "seed": setting.seed,
        "query_aware": setting.query_aware,
        "prefill_chunk_size": setting.prefill_chunk_size,
        "code": digest(kvcomp_code())[:8],
        # Without a build label such as "+cpu", so that another machine can resume.
        "versions": {name: version(name).partition("+")[0] for name in _LIBRARIES},
    }


def _benchmark_config(setting: Setting, benchmark: Benchmark) -> dict[str, Any]:
    """Packing or unpacking a file changes no question, and each is keyed by its content anyway."""
    path = setting.benchmark.get("path")
    if isinstance(benchmark, UserData) and isinstance(path, str):
        return setting.benchmark | {"path": uncompressed_name(path)}
    return setting.benchmark


def describe_cell(setting: dict[str, Any], benchmark: str, press: PressSpec) -> dict[str, Any]:
    """The store's record of a cell."""
    found = list(targets(press.config))
    code = sorted(map(digest, press_code(target for target, _ in found)))
    named = [press.config, *(_defaults(target, own) for target, own in found)]
    own_code = digest([code, list(map(_named_files, named))])
    # Recorded but not keyed: a release that changes no row's code keeps the rows.
    versions = {"kvcomp": version("kvcomp"), **setting["versions"]}
    keyed: list[Any] = [setting, press.name, press.config, press.bits, own_code]
    if press.in_16_bits:  # so that a cell without the axis has the key that it always had
        keyed.append({"byte_fraction": press.byte_fraction})
    answering = {name: x for name, x in setting.items() if name not in _CHANGE_NO_ANSWER}
    return {
        "cell": digest(keyed),
        "answers": digest([answering, *keyed[1:]]),  # cells with the same one answer alike
        "setting": digest(setting),
        "model": setting["model"]["name"],
        "benchmark": benchmark,
        "press": press.name,
        "ratio": press.ratio,
        "budget": press.budget,
        "byte_fraction": press.byte_fraction,
        "bits": press.bits,
        "options": {**press.options, "fingerprint": own_code[:8]},
        "config": {**setting, "versions": versions, "press": press.config},
    }


def files_digest(paths: Iterable[Path], sampled: bool = False) -> str:
    """A digest of the files' names and contents; if `sampled`, of 64 MiB spread over each."""
    found = hashlib.sha256()
    for path in sorted(paths):
        if path.is_file() and not path.name.startswith("."):
            size = path.stat().st_size
            found.update(json.dumps([path.name, size]).encode())
            step = max(_BLOCK, size // _SAMPLED_BLOCKS) if sampled else _BLOCK
            with path.open("rb") as file:
                for start in range(0, size, step):
                    file.seek(start)
                    found.update(file.read(_BLOCK))
    return found.hexdigest()[:16]


def _defaults(target: Any, config: dict[str, Any]) -> dict[str, str]:
    """The target's arguments that the config leaves alone, and whose default could be a path."""
    if not (inspect.isfunction(target) or inspect.isfunction(target.__init__)):
        return {}
    return {
        name: str(argument.default)
        for name, argument in inspect.signature(target).parameters.items()
        if name not in config and isinstance(argument.default, str | Path)
    }


def _named_files(config: dict[str, Any]) -> dict[str, str]:
    """Any option that names a file, and any for a path, weights or a folder that names one."""
    found = {}
    for key, value in flatten(config).items():
        for name in value if isinstance(value, list) else [value]:
            if isinstance(name, str) and name:
                path = Path(os.path.expanduser(name))
                if os.path.isfile(path):
                    found[name] = files_digest([path])
                elif key.endswith(("path", "weights", "folder")) and os.path.isdir(path):
                    found[name] = files_digest(path.rglob("*"))
    return found
