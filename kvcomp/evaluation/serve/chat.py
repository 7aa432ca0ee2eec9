"""`/v1/chat/completions`.

A conversation is compressed part by part, as `Turns` cuts it: its opening, and then each finished
turn. The pool only saves repeating that work, so a reply depends on nothing but its request.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvcomp.engine.context import Context, PlannedContext, outcome_of
from kvcomp.engine.request import Answer, Request
from kvcomp.evaluation.serve.chat_reply import ReplyFormat, ReplyStream
from kvcomp.evaluation.serve.chat_request import ChatRequest
from kvcomp.evaluation.serve.jobs import Job
from kvcomp.evaluation.serve.logprobs import Spelling, written
from kvcomp.evaluation.serve.model import ServedModel, usage_of
from kvcomp.evaluation.serve.protocol import ApiError, parsed, refusing
from kvcomp.model.chat import MARKERS, ChatTemplate
from kvcomp.model.replies import check_reads_calls, with_calls_as_text
from kvcomp.press.base import check_repeatable
from kvcomp.prompt.questions import Question
from kvcomp.prompt.turns import Turns


class _Conversation(NamedTuple):
    keys: list[str]
    context: Context | PlannedContext  # of all parts
    question: Question
    cached_tokens: int
    to_keep: dict[int, PlannedContext | None]  # by part; None if it is not compressed again now
    fork: int | None


def answer(model: ServedModel, raw: bytes, job: Job) -> dict[str, Any] | None:
    body = parsed(ChatRequest, raw)
    model.check_name(body.model)
    tools = body.tools if body.tool_choice == "auto" else []
    response_template = _response_template(model, body, bool(tools))
    with model.tokenizing, refusing("messages"):
        chat = _conversation(model, body, tools, job)
    most = body.max_completion_tokens or body.max_tokens
    requests = model.requests(chat.context, chat.question, body, most, response_template is None)
    if body.logprobs:
        requests = [replace(x, top_tokens=body.top_logprobs) for x in requests]
    lead, skips = chat.question.lead.after_users_text(), body.skip_special_tokens
    form = ReplyFormat(
        model.tokenizer, response_template, lead, tools, body.stop, skips, chat.keys[-1]
    )
    if body.stream:
        _stream(model, body, job, chat, requests, form)
        return None
    answers = model.answers(requests, job)
    _keep(model, chat)
    choices = _choices(form, answers)
    envelope = model.envelope("chat.completion", "chatcmpl")
    return envelope | {"choices": choices, "usage": _usage(chat, answers)}


def _stream(
    model: ServedModel,
    body: ChatRequest,
    job: Job,
    chat: _Conversation,
    requests: Sequence[Request],
    form: ReplyFormat,
) -> None:
    """Nothing is sent before the first token, so that a refused prompt has its own status."""
    envelope = model.envelope("chat.completion.chunk", "chatcmpl")
    streams, unbegun = [ReplyStream(form) for _ in requests], list(range(len(requests)))

    def send(index: int, delta: dict[str, Any]) -> None:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        job.send(envelope | {"choices": [choice]})

    def begin() -> None:
        while unbegun:
            send(unbegun.pop(0), {"role": "assistant", "content": ""})

    def on_token(index: int, token: int) -> None:
        begin()
        if delta := streams[index].add(token):
            send(index, delta)

    answers = model.answers(requests, job, on_token)
    begin()
    _keep(model, chat)
    last: list[dict[str, Any]] = []
    for index, choice in enumerate(_choices(form, answers)):
        if rest := streams[index].rest_of(choice.pop("message")):
            send(index, rest)
        last.append(choice | {"delta": {}})
    job.send_last(envelope, last, _usage(chat, answers), body.stream_options.include_usage)


def _choices(form: ReplyFormat, answers: Sequence[Answer]) -> list[dict[str, Any]]:
    spelling, choices = Spelling(form.tokenizer), []
    for index, own in enumerate(answers):
        message, reason = form.read(own)
        scores = own.likelihood and {"content": spelling.for_chat(written(own)), "refusal": None}
        choices.append(
            {"index": index, "message": message, "logprobs": scores, "finish_reason": reason}
        )
    return choices


def _response_template(model: ServedModel, body: ChatRequest, has_tools: bool) -> Any:
    """With no tools, there are no calls."""
    if has_tools:
        with refusing("tools"):
            check_reads_calls(model.response_template)
    if (template := model.response_template) is None:
        return None
    if body.skip_special_tokens and "skip_special_tokens" in body.model_fields_set:
        raise ApiError(
            "This model's replies are read by its response template, which needs the special "
            "tokens, and removes its own marks. Leave out skip_special_tokens.",
            "skip_special_tokens",
        )
    return template if has_tools else with_calls_as_text(template)


def _template(model: ServedModel, body: ChatRequest) -> ChatTemplate:
    """The server's, unless the request changes one of its variables."""
    template, given = model.template, body.chat_template_kwargs
    if not template.exists:
        raise ApiError("This model is served with no chat template. Use /v1/completions.")
    if given.enable_thinking not in (None, template.enable_thinking):
        if not template.can_think:
            raise ValueError("This model's chat template does not read enable_thinking.")
        template = replace(template, enable_thinking=bool(given.enable_thinking))
    if effort := body.reasoning_effort or given.reasoning_effort:
        variables = {**(template.variables or {}), "reasoning_effort": effort}
        template = replace(template, variables=variables)
        template.check_variables()
    return template


def _conversation(
    model: ServedModel, body: ChatRequest, tools: Sequence[dict[str, Any]], job: Job
) -> _Conversation:
    """Only the parts that the pool lacks are tokenised."""
    job.check_is_wanted()
    template, builder, press = _template(model, body), model.builder, model.press
    if template is not model.template:
        builder = replace(builder, template=replace(template, tokenizer=model.tokenizer))
    source = str(
        getattr(template.processor, "chat_template", None) or model.tokenizer.chat_template
    )
    messages = [x.for_template(source) for x in body.messages]
    # Rendering is slow too. A template may trim a message, and drop some of the assistant's.
    model.check_text("".join(x["content"].strip() for x in messages if x["role"] != "assistant"))
    turns = Turns(builder, messages, tools, "The conversation", body.question_starts)
    model.check_text(MARKERS.sub("", turns.text))
    if len(turns.keys) > 1:
        check_repeatable(press, "a conversation that has a reply in it already")

    # A press that has the model read the context again sees the template's variables too.
    keys = [f"{x} {template.enable_thinking} {template.variables}" for x in turns.keys]
    found = model.pool.find(keys)
    wanted = {0, turns.lasting - 1, found.fork, len(keys) - 1}
    to_keep: dict[int, PlannedContext | None] = {i: None for i in range(len(keys)) if i in wanted}
    context: Context | PlannedContext | None = found.context
    for number in range(found.parts, len(keys)):
        job.check_is_wanted()
        as_turn = {"past": context, "recompress": True, "chunk_size": None} if number else {}
        context = model.plan(turns.part(number), template=template, **as_turn)
        if number in wanted:
            to_keep[number] = context
    assert context is not None
    cached = 0 if found.context is None else found.context.length
    return _Conversation(keys, context, turns.question(), cached, to_keep, found.fork)


def _keep(model: ServedModel, chat: _Conversation) -> None:
    """The engine may have let go of a plan's context, when it ran out of memory."""
    outcomes = {i: plan and outcome_of(plan) for i, plan in chat.to_keep.items()}
    contexts = {i: x if isinstance(x, Context) else None for i, x in outcomes.items()}
    model.pool.store(chat.keys, contexts, chat.fork)


def _usage(chat: _Conversation, answers: Sequence[Answer]) -> dict[str, Any]:
    return usage_of(chat.context.length + len(chat.question.lead), answers, chat.cached_tokens)
