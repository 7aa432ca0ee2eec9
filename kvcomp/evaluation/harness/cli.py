"""The `kvcomp-lm-eval` command: lm-evaluation-harness's own, with the model `kvcomp` added."""

import logging
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from kvcomp.evaluation.sweep.errors import explain, is_bad_input

_COMMAND = "kvcomp-lm-eval"
_MODEL = "kvcomp.evaluation.harness.model:KVCompLM"


def main(argv: Sequence[str] | None = None) -> int:
    if find_spec("lm_eval") is None:
        print(
            f"{_COMMAND}: lm-evaluation-harness is not installed. In kvcomp's clone, install it "
            "with: pip install '.[lm-eval]'",
            file=sys.stderr,
        )
        return 1
    from lm_eval.__main__ import cli_evaluate

    _register_model()
    original = sys.argv
    try:
        sys.argv = [_COMMAND, *(original[1:] if argv is None else argv)]
        cli_evaluate()
    except Exception as error:
        if not is_bad_input(error) or logging.getLogger("lm_eval").isEnabledFor(logging.DEBUG):
            raise
        print(f"{_COMMAND}: {explain(error)}", file=sys.stderr)
        return 1
    finally:
        sys.argv = original
    return 0


def _register_model() -> None:
    """Unless this release of the harness has found our entry point by itself."""
    # The harness adds its own models only to an empty registry, so they go in first.
    import lm_eval.models  # noqa: F401
    from lm_eval.api.registry import model_registry

    if "kvcomp" not in model_registry:
        model_registry.register("kvcomp", target=_MODEL)
