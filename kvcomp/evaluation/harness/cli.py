"""The `kvcomp-lm-eval` command: lm-evaluation-harness's own, with the model `kvcomp` added."""

import sys
from importlib.util import find_spec

from kvcomp.errors import as_command

_COMMAND = "kvcomp-lm-eval"
_MODEL = "kvcomp.evaluation.harness.model:KVCompLM"


@as_command(_COMMAND)
def main(words: list[str]) -> None:
    if find_spec("lm_eval") is None:
        raise ImportError(
            "lm-evaluation-harness is not installed. In kvcomp's clone, install it with: "
            "pip install '.[lm-eval]'"
        )
    from lm_eval.__main__ import cli_evaluate

    _register_model()
    original = sys.argv
    try:
        sys.argv = [_COMMAND, *words]  # the harness reads no other
        cli_evaluate()
    finally:
        sys.argv = original


def _register_model() -> None:
    """Unless this release of the harness has found our entry point by itself."""
    # The harness adds its own models only to an empty registry, so they go in first.
    import lm_eval.models  # noqa: F401
    from lm_eval.api.registry import model_registry

    if "kvcomp" not in model_registry:
        model_registry.register("kvcomp", target=_MODEL)
