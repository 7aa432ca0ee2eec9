# The public names. `__init__.py` reads this list, and loads each name on first use.

from .cache.aging import AnswerRounding as AnswerRounding
from .cache.codecs import Codec as Codec
from .cache.codecs import Encoded as Encoded
from .cache.codecs import HalfCodec as HalfCodec
from .cache.codecs import MinMaxCodec as MinMaxCodec
from .cache.codecs import RotatedCodec as RotatedCodec
from .conformance.check_press import check_press as check_press
from .errors import UnsupportedError as UnsupportedError
from .errors import as_command as as_command
from .evaluation.benchmarks.base import Benchmark as Benchmark
from .evaluation.benchmarks.base import Sample as Sample
from .evaluation.launch.api import run_sweep as run_sweep
from .evaluation.results.load import load_results as load_results
from .evaluation.results.paper import paper_table as paper_table
from .evaluation.results.plots.lines import plot_cost as plot_cost
from .evaluation.results.plots.lines import plot_tradeoff as plot_tradeoff
from .evaluation.results.plots.maps import plot_diagnostics as plot_diagnostics
from .evaluation.results.plots.maps import plot_kept as plot_kept
from .evaluation.results.plots.maps import plot_needle as plot_needle
from .evaluation.results.plots.ranking import plot_ranking as plot_ranking
from .evaluation.results.plots.ranking import plot_tasks as plot_tasks
from .evaluation.results.report import write_report as write_report
from .evaluation.results.show_kept import show_kept as show_kept
from .evaluation.results.statistics import compare as compare
from .evaluation.results.statistics import summarize as summarize
from .files import read_records as read_records
from .files import read_text as read_text
from .integrations.adapter.attachment import attach as attach
from .integrations.adapter.cache import cache_bytes as cache_bytes
from .integrations.adapter.cache import kept_positions as kept_positions
from .integrations.kvpress.modules import stand_in_for_kvpress as stand_in_for_kvpress
from .integrations.pipeline.compressed_context import (
    CompressedContext as CompressedContext,
)
from .integrations.pipeline.conversation import Conversation as Conversation
from .integrations.pipeline.pipeline import KVPressPipeline as KVPressPipeline
from .integrations.pipeline.reply import Reply as Reply
from .keys.digests import weights_digest as weights_digest
from .press.base import Press as Press
from .press.base import Progress as Progress
from .press.budget import check_count as check_count
from .press.budget import kept_count as kept_count
from .press.coded import CodedPress as CodedPress
from .press.context_view import ContextView as ContextView
from .press.context_view import PassQueries as PassQueries
from .press.layer_view import LayerView as LayerView
from .press.protected import ProtectedPress as ProtectedPress
from .press.query_view import QueryView as QueryView
from .press.query_view import Selection as Selection
from .press.scorer import ScorerPress as ScorerPress
from .press.scorer import SizedPress as SizedPress
from .press.selector import ContextKeys as ContextKeys
from .press.selector import Pages as Pages
from .press.selector import SelectorPress as SelectorPress
from .press.sharing import shared as shared
from .tensor_files import read_tensors as read_tensors
from .tensor_files import write_tensors as write_tensors

_IMPORTED_AT: float
