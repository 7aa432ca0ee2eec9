"""LongMemEval (Wu et al., arXiv 2410.10813): a question about many earlier sessions of a chat.

The authors put the sessions into one prompt, and have a model judge the answers. Here the sessions
are the turns of one conversation, and an answer is scored by its words.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import groupby
from pathlib import Path

from kvcomp.evaluation.benchmarks.base import Sample, drawn
from kvcomp.evaluation.benchmarks.built_in import Draw
from kvcomp.evaluation.benchmarks.metrics import GENERAL_METRICS
from kvcomp.evaluation.benchmarks.published import OFFLINE_ADVICE, Published, local_path
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.data.rows import DataRow, brief, record_rows
from kvcomp.evaluation.option_checks import check_choice, chosen_tasks
from kvcomp.prompt.messages import Message

log = logging.getLogger(__name__)

_WITH_SHORT_ANSWERS = (
    "single-session-user",
    "single-session-assistant",
    "multi-session",
    "temporal-reasoning",
    "knowledge-update",
)
# Their references describe a good answer, and are none. Only a judge can score them.
_FOR_A_JUDGE = ("single-session-preference", "abstention")
_METRICS = {name: GENERAL_METRICS[name] for name in ("f1", "contains")}
_TASKS = dict.fromkeys((*_WITH_SHORT_ANSWERS, *_FOR_A_JUDGE), Task(_METRICS, 128))


@dataclass(kw_only=True)
class LongMemEval(Published):
    name = "longmemeval"
    turn_by_turn = True
    TASKS = _TASKS

    path: str = "xiaowu0162/longmemeval-cleaned"
    file: str = "longmemeval_s_cleaned.json"  # in that data set or folder
    metric: str | None = None

    def _metric(self) -> str | None:
        return self.metric

    @cached_property
    def _tasks(self) -> list[str]:
        asked = _WITH_SHORT_ANSWERS if self.tasks is None else self.tasks
        return chosen_tasks(self.name, asked, _TASKS)

    def _rows(self) -> Iterator[tuple[str, DataRow]]:
        for row in record_rows(self._file()):
            check_choice(f"task in {row.place}:", task := row.text("question_type"), _TASKS)
            task = "abstention" if str(row["question_id"]).endswith("_abs") else task
            if task in self._tasks:
                yield task, row

    def _file(self) -> Path:
        """Not through `datasets`, as the column of answers holds both texts and numbers."""
        if (local := local_path(str(self.path))) is not None:
            if not (file := local / self.file if local.is_dir() else local).is_file():
                raise FileNotFoundError(f"benchmark.file: there is no {self.file} in {self.path}.")
            return file
        from huggingface_hub import hf_hub_download

        try:
            source = self.path, self.file
            return Path(hf_hub_download(*source, repo_type="dataset", revision=self.revision))
        except Exception as error:  # its errors share no base class
            raise ValueError(
                f"Could not load {self.file} of {self.path}: {error}\n{OFFLINE_ADVICE}"
            ) from error

    def _parse(self, task: str, row: DataRow) -> Iterable[Sample]:
        messages = _conversation(row)
        unanswered = messages.pop()["content"] if messages[-1]["role"] == "user" else ""
        manner = "" if task in _FOR_A_JUDGE else " Reply in a few words."
        question = (
            f"It is now {row.text('question_date')}. Answer from what we have talked about."
            f"{manner}\n{row.text('question')}"
        )
        yield Sample(
            id="",
            task=task,
            context=unanswered,
            messages=messages,
            question=f"\n\n{question}" if unanswered else question,
            references=list(map(str, row.values("answer"))),
            details={"wording": "kvcomp", **row.pick("question_id", "question_type")},
        )

    def _samples(self, draw: Draw) -> list[Sample]:
        samples = [self._fitted(x, draw) for x in drawn(self._all, draw.limit, draw.seed)]
        if shortened := sum(x.details["dropped_turns"] > 0 for x in samples):
            log.warning(
                f"{shortened} of {len(samples)} conversations lose their oldest turns to fit, and "
                'perhaps the answer with them: see details["dropped_turns"].'
            )
        return samples

    def _fitted(self, sample: Sample, draw: Draw) -> Sample:
        """With as many of its newest turns as fit. Only those are tokenised."""
        meter, bare = draw.meter, replace(sample, messages=())
        limits = [draw.max_length]
        if self.max_prompt_tokens is not None:
            limits.append(self.max_prompt_tokens + meter.reserved(bare))
        messages, first = sample.messages, 0
        if any(limits):
            room, first = min(filter(None, limits)) - meter.total(bare), len(messages)
            while first:
                room -= meter.turn(*(x["content"] for x in messages[first - 2 : first]))
                if room < 0:
                    break
                first -= 2
        if messages and first == len(messages):
            raise ValueError(
                f"Sample {sample.id} has no room for even its last turn. The model's limit is "
                f"{draw.max_length}, and benchmark.max_prompt_tokens is {self.max_prompt_tokens}."
            )
        details = {**sample.details, "dropped_turns": first // 2}
        return replace(sample, messages=messages[first:], details=details)


def _conversation(row: DataRow) -> list[Message]:
    """The user opens each session with its date, and the roles alternate, as templates demand."""
    dates, sessions = row.values("haystack_dates"), row.values("haystack_sessions")
    if not sessions or len(dates) != len(sessions):
        raise row.error(f"it has {len(sessions)} sessions and {len(dates)} dates")
    said = []
    for index in sorted(range(len(dates)), key=lambda x: _moment(row, dates[x])):
        said.append(("user", f"A new session begins on {dates[index]}."))
        name = f"haystack_sessions[{index}]"
        for message in DataRow(row.place, {name: sessions[index]}).rows(name):
            check_choice(f"role in {message.place}:", message["role"], ("user", "assistant"))
            said.append((message["role"], message.text("content")))
    return [
        {"role": role, "content": "\n\n".join(text for _, text in run)}
        for role, run in groupby(said, lambda x: x[0])
    ]


def _moment(row: DataRow, date: object) -> datetime:
    try:
        return datetime.strptime(re.sub(r" \(\w+\)", "", str(date)), "%Y/%m/%d %H:%M")
    except ValueError:
        raise row.error(
            f"a date must read like 2023/05/20 (Sat) 14:30; got {brief(date)}"
        ) from None
