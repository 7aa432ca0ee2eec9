"""Which causal language models of the installed transformers are exact, refused or wrong.

`python -m experiments.model_census [model type ...]` fails if any is wrong or crashes.
"""

import argparse
import sys
import warnings
from collections import Counter

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from experiments.model_census.verdict import Outcome, judge


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="such as llama; by default, all")
    parser.add_argument("--tracebacks", action="store_true", help="print those of the errors")
    args = parser.parse_args(arguments)
    if unknown := set(args.model_types) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"transformers has no causal language model of type {min(unknown)!r}")

    counts: Counter[Outcome] = Counter()
    for model_type in args.model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict = judge(model_type)
        counts[verdict.outcome] += 1
        print(f"{model_type:26} {verdict.outcome.value:10} {verdict.reason}", flush=True)
        if args.tracebacks and verdict.traceback:
            print(verdict.traceback)
    tally = ", ".join(f"{counts[outcome]} {outcome.value}" for outcome in reversed(Outcome))
    print(f"\nOf {counts.total()} in transformers {transformers.__version__}: {tally}.")
    return 1 if counts[Outcome.WRONG] or counts[Outcome.CRASHED] else 0


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()  # tiny configs draw many remarks
    warnings.simplefilter("ignore")
    sys.exit(main())
