"""`layer.role` and `layer.turns`, wherever a press runs, against labels written out by hand."""

import pytest
import torch

import kvcomp
from kvcomp.engine.context import PlannedContext
from kvcomp.engine.request import Request
from kvcomp.model.tokens import Role, Span, Tokens
from kvcomp.prompt.builder import Prompt
from tests.support.engine import Bench
from tests.support.tiny import random_ids

ROLES = {role.name[0].lower(): role for role in Role if role != Role.UNKNOWN}


def said(letters, seed=0):
    """A token for each letter, which is the first of its role."""
    tokens = Tokens.of(random_ids(len(letters), seed=seed).tolist(), Span.TEXT)
    return Tokens(tokens.ids, tokens.spans, roles=torch.tensor([ROLES[x] for x in letters]).byte())


class Asking(kvcomp.Press):
    """It notes what it is told of each head, and evicts so that the heads differ in length."""

    in_bulk = takes_any_length = decodes = True

    def __init__(self):
        self.told, self.rows = [], set()

    def ask(self, layer, when):
        masks = torch.stack([layer.role(role.name.lower()) for role in ROLES.values()])
        assert torch.equal(masks.sum(0), (layer.positions >= 0).long())
        assert torch.equal(layer.turns < 0, layer.positions < 0)
        for own in zip(layer.positions, masks.long().argmax(0), layer.turns, strict=True):
            labels = zip(*(x.tolist() for x in own), strict=True)
            self.told.append((when, {(at, "suat"[x], turn) for at, x, turn in labels if at >= 0}))
        self.rows.add(len(layer._inputs.rows))

    def compress(self, layer):
        self.ask(layer, "compress")
        is_odd_head = torch.arange(len(layer.keys))[:, None] % 2 == 1
        return layer.keep((layer.positions != 1) | is_odd_head)

    def finish(self, context):
        for layer in context.layers.values():
            self.ask(layer, "finish")

    def due(self, progress):
        return True

    def while_decoding(self, layer):
        self.ask(layer, "decoding")
        return layer


def labels(letters, turns):
    return {(at, x, int(turn)) for at, (x, turn) in enumerate(zip(letters, turns, strict=True))}


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_in_a_prefill_a_turn_and_an_answer(model, chunk_size):
    bench, press = Bench(model), Asking()
    opening = PlannedContext(Prompt(said("ssuuaatt")), press, chunk_size=chunk_size)
    turn = PlannedContext(Prompt(said("aauua")), press, past=opening)
    bench.run([Request(turn, said("tta"), given_answer=[5, 6, 7])])

    expected = labels("ssuuaatt" + "aauua" + "tta" + "aa", "00000011" + "11222" + "333" + "33")
    assert {when for when, _ in press.told} == {"compress", "finish", "decoding"}
    assert all(told <= expected for _, told in press.told)
    assert press.told[-1][1] == expected


def test_rows_that_share_a_view_have_their_own_roles(model):
    bench, press, rows = Bench(model), Asking(), ["ssuuua", "suatuu"]
    plans = [PlannedContext(Prompt(said(x)), press) for x in rows]
    bench.run([Request(x, said("ua"), given_answer=[5, 6]) for x in plans])

    expected = labels("ssuuua" + "uaa", "000000" + "111"), labels("suatuu" + "uaa", "000111111")
    assert press.rows == {1, 2}  # `finish` sees one row
    assert all(told <= expected[0] or told <= expected[1] for _, told in press.told)
    assert all(("decoding", own) in press.told for own in expected)


def test_asking_is_an_error_where_only_ids_are_given(model):
    with (
        pytest.raises(kvcomp.UnsupportedError, match="does not say who wrote what"),
        Asking()(model),
    ):
        model(random_ids(1, 8))


def test_a_role_that_does_not_exist_is_named(pipe):
    class Mistaken(kvcomp.Press):
        def compress(self, layer):
            return layer.keep(layer.role("tools"))

    with pytest.raises(ValueError, match=r"No role 'tools'; there are \['system', 'user'"):
        pipe.compress("Tides.", press=Mistaken())
