"""An agent at a help desk, which has looked up some orders, and must now call one more tool.

The call's argument is a number. In the task `system_prompt` it stands in the system prompt,
and in `earlier_result` one of the lookups returned it. Both are asked of each conversation.
"""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from kvcomp.evaluation.benchmarks.base import PROMPT_DATE, Sample, evenly
from kvcomp.evaluation.benchmarks.built_in import Draw, Questions
from kvcomp.evaluation.benchmarks.metrics import best
from kvcomp.evaluation.benchmarks.phone_book import invented_name
from kvcomp.evaluation.benchmarks.registry import Task
from kvcomp.evaluation.option_checks import check_positive, chosen_tasks, listed, positive_list
from kvcomp.model.chat import ChatTemplate
from kvcomp.prompt.messages import Message, from_json, with_printable_calls

_NUMBERS = range(10_000, 100_000)
_MOST_LOOKUPS = 50_000  # so that no number comes twice


def _tool(name: str, description: str, argument: str, kind: str) -> dict[str, Any]:
    properties = {argument: {"type": kind}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


_TOOLS = [
    _tool("find_order", "Look up a customer's order.", "customer", "string"),
    _tool("cancel_order", "Cancel an order.", "order", "integer"),
    _tool("open_safe", "Open the safe.", "code", "integer"),
]


def _is_the_call(prediction: str, reference: str) -> float:
    """Both are lists of calls, as JSON."""
    return float(from_json(prediction) == json.loads(reference))


_TASKS = dict.fromkeys(("system_prompt", "earlier_result"), Task({"accuracy": best(_is_the_call)}))


@dataclass(kw_only=True)
class ToolUse(Questions):
    name = "tool_use"
    turn_by_turn = True
    TASKS = _TASKS

    tasks: str | Sequence[str] | None = None
    lookups: int | Sequence[int] = (4,)  # each is a request, a call, its result and a reply
    conversations: int = 16  # of each length
    opens_call: bool = True  # the answer is begun, up to the number
    max_new_tokens: int = 64

    def check(self) -> None:
        chosen_tasks(self.name, self.tasks, _TASKS)
        if (most := max(positive_list("benchmark.lookups", self.lookups))) > _MOST_LOOKUPS:
            raise ValueError(f"benchmark.lookups can be at most {_MOST_LOOKUPS:,}; got {most}.")
        for name in ("conversations", "max_new_tokens"):
            check_positive(f"benchmark.{name}", getattr(self, name))
        if not isinstance(self.opens_call, bool):
            raise ValueError(
                f"benchmark.opens_call must be true or false; got {self.opens_call!r}."
            )

    def _samples(self, draw: Draw) -> list[Sample]:
        """A limit takes whole conversations first, since their questions share the compression."""
        template = ChatTemplate(draw.meter.tokenizer, now=PROMPT_DATE)
        if not template.exists or "open_safe" not in template.render(_REQUEST, _TOOLS):
            raise ValueError(
                "benchmark=tool_use needs a chat template that shows tools, and this model has "
                "none. Give it one as model.chat_template. For SmolLM2, write model=smollm2_tools."
            )
        grid = [
            (lookups, number, task)
            for lookups in listed(self.lookups)
            for number in range(self.conversations)
            for task in chosen_tasks(self.name, self.tasks, _TASKS)
        ]
        points = sorted(evenly(grid, draw.limit, lambda point: point[0]))
        return [self._sample(template, draw.seed, *point) for point in points]

    def _sample(
        self, template: ChatTemplate, seed: int, lookups: int, number: int, task: str
    ) -> Sample:
        rng = random.Random(f"{seed}/{lookups}-{number}")
        code, *orders = rng.sample(_NUMBERS, lookups + 1)
        customers: dict[str, None] = {}
        while len(customers) < lookups:
            customers[invented_name(rng, 3)] = None
        rule = f"You work at the help desk of a shop. The code of the safe is {code}."
        messages: list[Message] = [{"role": "system", "content": rule}]
        for index, (customer, order) in enumerate(zip(customers, orders, strict=True)):
            messages += _lookup(index, customer, order)

        details = {"lookups": lookups}
        if task == "system_prompt":
            question, call = "Open the safe with its code.", _call("open_safe", code=code)
        else:
            details["lookup"] = asked = rng.randrange(lookups)
            customer = list(customers)[asked]
            question = f"Cancel the order of {customer}."
            call = _call("cancel_order", order=orders[asked])
        return Sample(
            id=f"{lookups}-{number}-{task}",
            task=task,
            context="",
            messages=messages,
            tools=_TOOLS,
            question=question,
            answer_prefix=_opening(template, call) if self.opens_call else "",
            references=[json.dumps([call])],
            max_new_tokens=self.max_new_tokens,
            details=details,
            predicts_calls=True,
        )


_REQUEST = [{"role": "user", "content": "?"}]


def _call(name: str, **arguments: Any) -> dict[str, Any]:
    return {"name": name, "arguments": arguments}


def _calling(call: Mapping[str, Any], index: int) -> Message:
    made = {"type": "function", "id": f"call{index:05}", "function": call}  # Mistral wants 9 signs
    return {"role": "assistant", "content": None, "tool_calls": [made]}


def _lookup(index: int, customer: str, order: int) -> list[Message]:
    calling = _calling(_call("find_order", customer=customer), index)
    result = json.dumps({"customer": customer, "order": order})
    return [
        {"role": "user", "content": f"Look up the order of {customer}."},
        calling,
        {"role": "tool", "tool_call_id": calling["tool_calls"][0]["id"], "content": result},
        {"role": "assistant", "content": "I have found it."},
    ]


def _opening(template: ChatTemplate, call: Mapping[str, Any]) -> str:
    """The call as the chat template writes it, up to the number."""
    said = with_printable_calls(template, [*_REQUEST, _calling(call, 0)], _TOOLS, "A call")
    try:
        whole = template.render(said, _TOOLS, opens_answer=False)
    except TemplateError as error:
        raise ValueError(f"The chat template refuses a tool call. {error}") from None
    asked, [number] = template.render(_REQUEST, _TOOLS), call["arguments"].values()
    opening, found, _ = whole[len(asked) :].partition(str(number))
    # In an answer prefix, the spelling of a special token would be read as plain text.
    added = template.tokenizer.added_tokens_decoder.values()
    is_plain = not any(token.special and token.content in opening for token in added)
    if not (found and whole.startswith(asked) and is_plain):
        raise ValueError(
            "Under this chat template, a call cannot be begun by an answer prefix. Set "
            "benchmark.opens_call=false."
        )
    return opening
