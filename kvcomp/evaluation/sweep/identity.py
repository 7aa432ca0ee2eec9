"""What a sweep's cells and samples are stored under: all that could change their rows."""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import Any

from kvcomp import keys
from kvcomp.evaluation.benchmarks.base import Benchmark, Sample, name_of
from kvcomp.evaluation.data.user_data import UserData
from kvcomp.evaluation.results.names import flatten
from kvcomp.evaluation.results.store import Record
from kvcomp.evaluation.sweep.build import targets
from kvcomp.evaluation.sweep.options import Setting
from kvcomp.evaluation.sweep.scoring import Scorer
from kvcomp.evaluation.sweep.spec import Job, PressSpec, SweepObjects
from kvcomp.files import uncompressed_name
from kvcomp.keys import digest
from kvcomp.model.identity import edits_key

# kvcomp's packages that change no answer and no score. What `data` reads is keyed as samples.
NO_EFFECT = ("conformance", "evaluation/data", "evaluation/results")
# Options that decide only which rows and columns are computed, and where. Any other one counts.
_CHANGE_NO_ROW = {"limit", "shards", "batch_size", "memory_limit_gb"}
_CHANGE_NO_ROW |= {"fidelity", "cost", "diagnostics"}
# With any of these, a cell gives the same answer to the same sample.
_CHANGE_NO_ANSWER = ("metric", "metric_fingerprint", "benchmark_fingerprint")
_LENGTH = 8  # of a key that results show


def sample_digest(sample: Sample) -> str:
    """A sample that lost no token is the same, whether or not it was held to the model's limit."""
    fields = asdict(replace(sample, details={"truncated_tokens": 0, **sample.details}))
    if not sample.predicts_calls:  # as in the rows of releases that had no such field
        del fields["predicts_calls"]
    return digest(fields)


@contextmanager
def with_own_keys(jobs: Sequence[Job], objects: SweepObjects) -> Iterator[list[Job]]:
    """The model and the data given to `run_sweep` are keyed here. Run the jobs in the block."""
    sweep_id, found = uuid.uuid4().hex, {}
    with ExitStack() as in_use:
        if (model := objects.model) is not None:
            edits = partial(edits_key, model.parts, model.tokenizer, sweep_id)
            found["model_edits"] = in_use.enter_context(keys.in_use(edits))[:_LENGTH]
        if objects.data is not None:
            found["benchmark_fingerprint"] = keys.of_object(objects.data, sweep_id)[:_LENGTH]
        yield [replace(job, own_keys=found, sweep_id=sweep_id) for job in jobs]


@contextmanager
def cells_of(
    job: Job, objects: SweepObjects, model: dict[str, Any], benchmark: Benchmark, scorer: Scorer
) -> Iterator[list[Record]]:
    """The store's records of a job's cells. The job must run within the block.

    Code is keyed here, as its files may have been edited while the job was in a cluster's queue.
    """
    with ExitStack() as in_use:

        def key(of: Any, *items: Any) -> str:
            key_now = partial(of, *items, unreadable=job.sweep_id)
            return in_use.enter_context(keys.in_use(key_now))[:_LENGTH]

        own: dict[str, Any] = dict(job.own_keys)
        if objects.model is None and (patches := keys.patches_of_transformers()):
            own["model_edits"] = key(keys.of_object, patches)
        if objects.benchmark is not None:
            own["benchmark_fingerprint"] = key(keys.of_object, benchmark)
        if scorer.own_code is not None:
            own["metric"] = scorer.name
            own["metric_fingerprint"] = key(keys.of_object, scorer.own_code)
        setting = _describe_setting(job.setting, model, benchmark) | own
        parts = [_parts_of(press) for press in job.presses]
        distinct = {repr(x): x for x in parts}  # a press is keyed once for all its sizes
        press_keys = {text: key(keys.of_press, *x) for text, x in distinct.items()}
        yield [
            _describe_cell(setting, name_of(benchmark), press, press_keys[repr(x)])
            for press, x in zip(job.presses, parts, strict=True)
        ]


def _describe_setting(setting: Setting, model: dict[str, Any], benchmark: Benchmark) -> Record:
    options = {name: x for name, x in setting if name not in _CHANGE_NO_ROW and x is not None}
    if not setting.turn_by_turn:
        options.pop("turn_by_turn", None)
    config, path = setting.benchmark, setting.benchmark.get("path")
    if isinstance(benchmark, UserData) and isinstance(path, str):
        config = config | {"path": uncompressed_name(path)}  # packing it changes no question
    return options | {
        "model": _as_stored(model),
        "benchmark": _as_stored(config),
        "benchmark_version": benchmark.version,
        "prefill_chunk_size": setting.prefill_chunk_size,
        "code": keys.of_kvcomp(*NO_EFFECT, "evaluation/harness", "evaluation/serve")[:_LENGTH],
        # Without a build label such as "+cpu", so that another machine can resume.
        "versions": {name: version(name).partition("+")[0] for name in ("torch", "transformers")},
    }


def _as_stored(config: dict[str, Any]) -> dict[str, Any]:
    """With text for its keys, which may be numbers too, as in `max_memory`."""
    return json.loads(json.dumps(config))


def _parts_of(press: PressSpec) -> list[Any]:
    """The classes and functions that build it, and the options that could name a file."""
    named = {k: x for k, x in flatten(press.config).items() if isinstance(x, str | list)}
    return [*(target for target, _ in targets(press.config)), named]


def _describe_cell(setting: Record, benchmark: str, press: PressSpec, key: str) -> Record:
    config = _as_stored(press.config)
    keyed = [press.name, config, press.bits, press.byte_fraction, press.in_16_bits, key]
    keyed += [press.read_fraction, press.key_codec, press.value_codec]
    answering = {name: x for name, x in setting.items() if name not in _CHANGE_NO_ANSWER}
    # Recorded but not keyed: a release that changes no row's code keeps the rows.
    versions = {"kvcomp": version("kvcomp"), **setting["versions"]}
    return {
        "cell": digest([setting, keyed]),
        "answers": digest([answering, keyed]),  # cells with the same one answer alike
        "setting": digest(setting),
        "model": setting["model"]["name"],
        "benchmark": benchmark,
        "press": press.name,
        "ratio": press.ratio,
        "budget": press.budget,
        "byte_fraction": press.byte_fraction,
        "target_read_fraction": press.read_fraction,
        "bits": press.bits,
        "key_codec": press.key_codec,
        "value_codec": press.value_codec,
        "options": {**press.options, "fingerprint": key},
        "config": {**setting, "versions": versions, "press": config},
    }
