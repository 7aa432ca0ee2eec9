"""Exact KV-cache compression. Importing registers the pipeline task, and patches nothing.

Names load on first use, so that reading or scoring results does not import torch.
"""

from importlib import import_module as _import_module
from time import time as _time
from typing import TYPE_CHECKING, Any

import wrapt as _wrapt

if TYPE_CHECKING:
    from kvcomp.cache.aging import AnswerRounding as AnswerRounding
    from kvcomp.cache.codecs import Codec as Codec
    from kvcomp.cache.codecs import Encoded as Encoded
    from kvcomp.cache.codecs import HalfCodec as HalfCodec
    from kvcomp.cache.codecs import MinMaxCodec as MinMaxCodec
    from kvcomp.cache.codecs import RotatedCodec as RotatedCodec
    from kvcomp.conformance.check_press import check_press as check_press
    from kvcomp.errors import UnsupportedError as UnsupportedError
    from kvcomp.evaluation.benchmarks.base import Benchmark as Benchmark
    from kvcomp.evaluation.benchmarks.base import Sample as Sample
    from kvcomp.evaluation.launch.api import run_sweep as run_sweep
    from kvcomp.evaluation.results.load import load_results as load_results
    from kvcomp.evaluation.results.paper import paper_table as paper_table
    from kvcomp.evaluation.results.plots.lines import plot_cost as plot_cost
    from kvcomp.evaluation.results.plots.lines import plot_tradeoff as plot_tradeoff
    from kvcomp.evaluation.results.plots.maps import plot_diagnostics as plot_diagnostics
    from kvcomp.evaluation.results.plots.maps import plot_kept as plot_kept
    from kvcomp.evaluation.results.plots.maps import plot_needle as plot_needle
    from kvcomp.evaluation.results.plots.ranking import plot_ranking as plot_ranking
    from kvcomp.evaluation.results.plots.ranking import plot_tasks as plot_tasks
    from kvcomp.evaluation.results.report import write_report as write_report
    from kvcomp.evaluation.results.show_kept import show_kept as show_kept
    from kvcomp.evaluation.results.statistics import compare as compare
    from kvcomp.evaluation.results.statistics import summarize as summarize
    from kvcomp.files import read_records as read_records
    from kvcomp.files import read_text as read_text
    from kvcomp.integrations.adapter.attachment import attach as attach
    from kvcomp.integrations.adapter.cache import cache_bytes as cache_bytes
    from kvcomp.integrations.adapter.cache import kept_positions as kept_positions
    from kvcomp.integrations.kvpress.modules import stand_in_for_kvpress as stand_in_for_kvpress
    from kvcomp.integrations.pipeline.compressed_context import (
        CompressedContext as CompressedContext,
    )
    from kvcomp.integrations.pipeline.conversation import Conversation as Conversation
    from kvcomp.integrations.pipeline.pipeline import KVPressPipeline as KVPressPipeline
    from kvcomp.press.base import Press as Press
    from kvcomp.press.base import Progress as Progress
    from kvcomp.press.budget import check_count as check_count
    from kvcomp.press.budget import kept_count as kept_count
    from kvcomp.press.context_view import ContextView as ContextView
    from kvcomp.press.layer_view import LayerView as LayerView
    from kvcomp.press.scorer import ScorerPress as ScorerPress
    from kvcomp.press.scorer import SizedPress as SizedPress
    from kvcomp.press.sharing import shared as shared
    from kvcomp.tensor_files import read_tensors as read_tensors
    from kvcomp.tensor_files import write_tensors as write_tensors

_HOMES = {
    "AnswerRounding": "cache.aging",
    "Benchmark": "evaluation.benchmarks.base",
    "Codec": "cache.codecs.base",
    "CompressedContext": "integrations.pipeline.compressed_context",
    "ContextView": "press.context_view",
    "Conversation": "integrations.pipeline.conversation",
    "Encoded": "cache.codecs.base",
    "HalfCodec": "cache.codecs.half",
    "KVPressPipeline": "integrations.pipeline.pipeline",
    "LayerView": "press.layer_view",
    "MinMaxCodec": "cache.codecs.min_max",
    "Press": "press.base",
    "Progress": "press.base",
    "RotatedCodec": "cache.codecs.rotated",
    "Sample": "evaluation.benchmarks.base",
    "ScorerPress": "press.scorer",
    "SizedPress": "press.scorer",
    "UnsupportedError": "errors",
    "attach": "integrations.adapter.attachment",
    "cache_bytes": "integrations.adapter.inspection",
    "check_count": "press.budget",
    "check_press": "conformance.check_press",
    "compare": "evaluation.results.statistics",
    "kept_count": "press.budget",
    "kept_positions": "integrations.adapter.inspection",
    "load_results": "evaluation.results.load",
    "paper_table": "evaluation.paper.table",
    "plot_cost": "evaluation.plots.cost",
    "plot_diagnostics": "evaluation.plots.diagnostics",
    "plot_kept": "evaluation.plots.maps",
    "plot_needle": "evaluation.plots.maps",
    "plot_ranking": "evaluation.plots.ranking",
    "plot_tasks": "evaluation.plots.ranking",
    "plot_tradeoff": "evaluation.plots.tradeoff",
    "read_records": "files",
    "read_tensors": "tensor_files",
    "read_text": "files",
    "run_sweep": "evaluation.launch.api",
    "shared": "press.sharing",
    "show_kept": "evaluation.view.show",
    "stand_in_for_kvpress": "integrations.kvpress.modules",
    "summarize": "evaluation.results.statistics",
    "write_report": "evaluation.report.write",
    "write_tensors": "tensor_files",
}
__all__ = sorted(_HOMES)
_IMPORTED_AT = _time()  # no press was imported before this


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kvcomp' has no attribute {name!r}")
    return getattr(_import_module(f"kvcomp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


# The pipeline's module registers the task: now if transformers' pipelines are loaded, else then.
_wrapt.register_post_import_hook(
    lambda _: _import_module("kvcomp.integrations.pipeline.pipeline"), "transformers.pipelines"
)
