import torch
from hypothesis import given
from hypothesis import strategies as st

from kvcomp.engine.rows import InputRecord, Lookback, Remembered, TokenInputs


@given(st.lists(st.integers(-4, 6).filter(bool)), st.none() | st.integers(1, 8))
def test_a_lookback_holds_what_a_list_would(changes, limit):
    """A positive change feeds so many tokens, and a negative one crops them."""
    lookback, expected = Lookback(), []
    for number, count in enumerate(changes):
        if count < 0:
            lookback, expected = lookback.without_newest(-count), expected[:count]
            continue
        tokens = 10.0 * number + torch.arange(8)  # the record has other rows' tokens too
        record = InputRecord.of({5: TokenInputs(tokens[:, None, None, None], tokens[:, None])})
        lookback = lookback.plus(Remembered(record, range(1, 1 + count), limit))
        expected = (expected + tokens[1 : 1 + count].tolist())[-(limit or 10**6) :]
    held = [x.by_layer()[5].hidden_states[at].item() for x, own in lookback.ranges for at in own]
    assert (held, lookback.nbytes) == (expected, 8 * len(expected))
