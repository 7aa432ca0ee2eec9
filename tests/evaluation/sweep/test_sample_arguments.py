import pytest

import kvcomp
from kvcomp.evaluation.sweep.samples import wanted_arguments


def benchmark_with(samples):
    return type("Mine", (kvcomp.Benchmark,), {"samples": samples})()


@pytest.mark.parametrize(
    ("samples", "wanted"),
    [
        (lambda self: [], ""),
        (lambda self, seed, tokenizer, verbose=False: [], "tokenizer seed"),
        (lambda self, *args, **kwargs: [], "tokenizer max_length limit seed query_aware"),
    ],
)
def test_samples_is_given_the_arguments_that_it_names(samples, wanted):
    assert wanted_arguments(benchmark_with(samples)) == wanted.split()


@pytest.mark.parametrize(
    ("samples", "name"),
    [(lambda self, tok, length, count, rng, aware: [], "tok"), (lambda self, seed, /: [], "seed")],
)
def test_an_argument_that_cannot_be_given_by_name_is_refused(samples, name):
    with pytest.raises(ValueError, match=f"Mine.samples may take any of tokenizer, .*'{name}'"):
        wanted_arguments(benchmark_with(samples))
