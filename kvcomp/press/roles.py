"""Whose message each of a row's tokens is in, and the entries that are protected for that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor

from kvcomp.cache.transfer import upload
from kvcomp.errors import UnsupportedError
from kvcomp.model.tokens import Role, Span, Tokens

Sections = tuple[tuple[int, int], ...]  # each a first position, and the one after the last
_NAMES = {role.name.lower(): role for role in Role if role != Role.UNKNOWN}
_ENDLESS = 2**62


def role_named(name: str) -> Role:
    if not isinstance(name, str) or name not in _NAMES:
        raise ValueError(f"No role {name!r}; there are {list(_NAMES)}.")
    return _NAMES[name]


class RowRoles:
    """Of the tokens that a row is given. All that follow those are the assistant's.

    Nothing is worked out until a press asks, and then only once. Tokens lie in *runs* that have one
    role and one turn, so the tables are as short as the list of messages.
    """

    def __init__(self, *given: Tokens) -> None:
        self._given = given
        self._sections: dict[tuple[Role, ...], Sections] = {}
        self._uploaded: dict[torch.device, Tensor] = {}

    @cached_property
    def _runs(self) -> Tensor:
        """`[3, runs]` on the host: the position at which each ends, its role, and its turn."""
        tokens = reduce(add, (*self._given, Tokens.of([0], Span.ANSWER, Role.ASSISTANT)))
        labels = torch.stack([tokens.roles.long(), tokens.turns])
        later = labels.diff().any(0).nonzero()[:, 0] + 1  # where each run but the first begins
        stops = F.pad(later, (0, 1), value=_ENDLESS)
        return torch.cat([stops[None], labels[:, F.pad(later, (1, 0))]])

    @cached_property
    def are_known(self) -> bool:
        return bool(self._given) and all(x.roles.cpu().all() for x in self._given)

    def check_are_known(self) -> None:
        if not self.are_known:
            raise UnsupportedError(
                "The press asks for the role or the turn of each token, and this input does not "
                "say who wrote what. Give the pipeline or a chat the text or the messages. Token "
                "ids, as under `with press(model)` or from lm-eval, have no roles, and nor has a "
                "context that was saved by kvcomp 0.10 or earlier."
            )

    def sections(self, roles: tuple[Role, ...], start: int = 0, stop: int = _ENDLESS) -> Sections:
        """Where the tokens of these roles lie, among the positions from `start` up to `stop`."""
        if roles not in self._sections:
            self.check_are_known()
            stops, said_by, _ = self._runs.tolist()
            runs = zip([0, *stops], stops, said_by, strict=False)
            self._sections[roles] = tuple((a, b) for a, b, role in runs if role in roles)
        return _within(self._sections[roles], start, stop)

    def runs_on(self, device: torch.device) -> Tensor:
        if device not in self._uploaded:
            self.check_are_known()
            self._uploaded[device] = upload(self._runs, device)
        return self._uploaded[device]


NO_ROLES = RowRoles()


def roles_and_turns(rows: Sequence[RowRoles], positions: Tensor) -> tuple[Tensor, Tensor]:
    """Both `[H, T]`, for the entries of rows whose heads lie one row after another."""
    tables = [row.runs_on(positions.device) for row in rows]
    most = max(table.shape[1] for table in tables)
    tables = [F.pad(table, (0, most - table.shape[1]), value=_ENDLESS) for table in tables]
    stops, roles, turns = torch.stack(tables, dim=1)
    runs = torch.searchsorted(stops, positions.reshape(len(rows), -1).contiguous(), right=True)
    return roles.gather(1, runs).view_as(positions), turns.gather(1, runs).view_as(positions)


@dataclass(eq=False)
class Protection:
    """The positions that a view keeps whatever its press chooses, in one run of that press.

    The press still reads them, so its scores are those that it has without protection. But it
    spends its size on the others: `rank` puts them last, `keep` adds them, and `edit` spares them.
    """

    sections: Sections
    quota: int | None  # the other entries that a head keeps, if the press has said
    writes: list[int]  # to the view's keys and values, before the press ran
    is_in_every_head: bool = True  # not so in a part that a press has cut out for itself
    rotated_keys: Tensor | None = None  # what the view's method of that name last returned
    spared_keys: bool = False  # whether `edit` has passed over new keys for them

    @property
    def count(self) -> int:
        return count_of(self.sections)

    def of_part(self, start: int = 0, stop: int = _ENDLESS) -> "Protection":
        sections = _within(self.sections, start, stop)
        return replace(self, sections=sections, quota=None, is_in_every_head=False)

    def mask(self, positions: Tensor) -> Tensor:
        bounds = upload([x for section in self.sections for x in section], positions.device)
        return torch.searchsorted(bounds, positions.contiguous(), right=True) % 2 == 1

    def added_to(self, chosen: Tensor, protected: Tensor, usable: Tensor, layers: int) -> Tensor:
        """`[H, T]`: what to keep of so many layers, of which a press has `chosen` some entries.

        A press that sorts for itself may spend a part of its quota on protected entries. Those
        places go to the newest `usable` entries that it left out, so that no budget lies idle.
        """
        if self.quota is None:
            return chosen | protected
        fills_quota = (chosen.sum(1) == self.quota).view(layers, -1).all(1, keepdim=True)
        spare = (chosen & protected).sum(1).view(layers, -1) * fills_quota
        left_out = usable & ~chosen
        from_newest = left_out.flip(1).cumsum(1).flip(1)
        return chosen | protected | (left_out & (from_newest <= spare.view(-1, 1)))


def count_of(sections: Sections) -> int:
    return sum(stop - start for start, stop in sections)


def _within(sections: Sections, start: int, stop: int) -> Sections:
    cut = ((max(first, start), min(end, stop)) for first, end in sections)
    return tuple((first, end) for first, end in cut if first < end)
