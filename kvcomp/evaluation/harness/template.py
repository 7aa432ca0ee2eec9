"""What kvcomp must know of the chat template that the harness has put its prompts in."""

from contextlib import suppress
from typing import Any

from kvcomp.model.chat_template import MARKER, ChatTemplate
from kvcomp.model.reasoning import Marks


class HarnessTemplate:
    def __init__(self, lm: Any) -> None:
        variables = dict(lm.chat_template_args)
        thinking = variables.pop("enable_thinking", None)
        self.chat = ChatTemplate(lm.tokenizer, None, bool(thinking), variables=variables)
        self.chat.check_variables()
        self._before_reply = ""
        if self.chat.exists:
            with suppress(Exception):  # then the harness cannot have used the template either
                asked = lm.apply_chat_template([{"role": "user", "content": MARKER.format(0)}])
                self._before_reply = asked.partition(MARKER.format(0))[2]
        self._opened = self.chat.reasoning.left_open(self._before_reply)
        self._closing = self.chat.reasoning.closing_after(self._before_reply)

    def reasoning_opened_in(self, prompt: str) -> Marks | None:
        return self._opened if self._awaits_reply(prompt) else None

    def up_to_answer(self, prompt: str) -> str:
        """For a prompt that is followed by text to score, which is no reasoning."""
        return prompt + self._closing if self._awaits_reply(prompt) else prompt

    def _awaits_reply(self, prompt: str) -> bool:
        return bool(self._before_reply) and prompt.endswith(self._before_reply)
