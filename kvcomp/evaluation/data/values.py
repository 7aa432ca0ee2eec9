"""What a cell of a user's file means, whichever tool wrote it: text, answers or messages."""

import ast
import datetime
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from kvcomp.evaluation.data.rows import Unreadable, brief
from kvcomp.files import parse_literal
from kvcomp.prompt.messages import Message, checked_messages, tool_schemas

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_QUOTED}\s*(?:,\s*)?)*\]")
_NUMBER = r"[-+]?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?"
_ITEM = rf"(?:{_QUOTED}|{_NUMBER}|None|nan|null|[Tt]rue|[Ff]alse|\.\.\.)"
# The opening of what pandas writes for a cell that holds several values.
_COLLECTION = re.compile(
    rf"""\[\s*{_ITEM}(?:\s*,\s*|\s+){_ITEM}(?:[,\s].*)?\]  # [3, 4], [3 4], ['a', None]
    | \[\s*(?:np\.\w+\(|array\(|Decimal\(|[\[({{]\s*{_ITEM}).*\]  # [np.int64(3)], [['a'], ['b']]
    | \[\s*(?:None|nan|null)\s*\]
    | [({{]{_QUOTED}(?:,\s*{_ITEM})*,?[)}}]  # ('a', 'b'), {{'a', 'b'}}
    | \({_ITEM}(?:,|(?:,\s*{_ITEM})+)\) | \{{{_ITEM}(?:,\s*{_ITEM})+\}}  # (3,), (3, 4), {{3, 4}}
    | \(np\.\w+\(.*\)
    """,
    re.VERBOSE | re.DOTALL,
)
_PRINTED_RECORDS = re.compile(rf"\{{'(?:title|sentences)': (?:\[|array\()|\[\[{_QUOTED}, \[")
_WRITTEN_RECORDS = re.compile(r"""\[\s*\[?\s*\{\s*['"]\w+['"]\s*:""")
_PASSAGE_FIELDS = ("text", "paragraph_text", "passage_text", "content", "contents", "sentences")
_FAILED_FORMULAS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#N/A", "#ERROR!"}

# What chat templates read. Data sets add others, such as a time or the mark of the evidence.
_MESSAGE_FIELDS = (
    *("role", "content", "name", "tool_calls", "tool_call_id"),
    *("reasoning_content", "reasoning", "thinking", "tool_plan"),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"} | {
    "function_call": "assistant",
    **{role: role for role in ("system", "user", "assistant", "tool")},
}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> str:
    """42, 42.0 and "42" are one answer."""
    if isinstance(value, Unreadable):
        raise ValueError(value.cause)
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        if surrogate := re.search("[\ud800-\udfff]", value):
            raise ValueError(f"has half of a surrogate pair at character {surrogate.start()}")
        if value.strip() in _FAILED_FORMULAS:
            raise ValueError(f"holds the spreadsheet error {value.strip()}")
        return value
    if isinstance(value, bool | int):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        return format(Decimal(str(value)).normalize(), "f")
    if isinstance(value, datetime.date | datetime.time):
        return str(value).removesuffix(" 00:00:00")
    raise ValueError(f"must be text or a number; got {brief(value)}")


def as_trimmed_text(value: Any) -> str:
    return as_text(value).strip()


def as_context(value: Any) -> str:
    """Text, a list of passages, or HotpotQA's titles and sentences."""
    if isinstance(value, Mapping) and value.keys() == {"title", "sentences"}:
        value = [list(pair) for pair in zip(value["title"], value["sentences"], strict=True)]
    elif isinstance(value, Mapping) and value.keys() & set(_PASSAGE_FIELDS):
        value = _passage_records(value)
    if not isinstance(value, list):
        return as_text(value).strip()
    return "\n\n".join(_passage(item) for item in value)


def printed_context(cell: str) -> Any:
    """A table's context, which may be passages or messages, as JSON or as pandas prints them."""
    text = cell.strip()
    if _PRINTED_RECORDS.match(text):
        raise ValueError("holds titles and sentences printed as text. Export JSONL or Parquet")
    if not _WRITTEN_RECORDS.match(text):
        return _listed_texts(text) if _LIST_OF_TEXTS.fullmatch(text) else cell
    records, is_json = parse_literal(text), '"' in text.partition(":")[0]
    names = set(re.findall(r"""['"](\w+)['"]\s*:""", text))
    is_chat = "role" in names or {"from", "value"} <= names
    has_passages = not names.isdisjoint(_PASSAGE_FIELDS)
    if is_json and not (is_chat and names & {"content", "value"}) and not has_passages:
        return cell  # a document that is in JSON
    if records is None or (is_json and not is_chat and names - {"title", *_PASSAGE_FIELDS}):
        raise ValueError(
            "may be passages or messages, or else a document. Export JSONL or Parquet, where a "
            "list differs from a text"
        )
    return records


def written_list(text: str) -> Any:
    """What a cell holds as JSON, or as pandas printed it; or else the text."""
    if _LIST_OF_TEXTS.fullmatch(text.strip()):
        return _listed_texts(text)
    return text if (value := parse_literal(text)) is None else value


def _passage_records(record: Mapping[str, Any]) -> list[Any]:
    """One passage; or several as `datasets` stores them, with a list in each field."""
    lists = {name: record[name] for name in ("title", *_PASSAGE_FIELDS) if record.get(name)}
    if not all(isinstance(x, list) for x in lists.values()):
        return [record]
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(f"has lists of different lengths in {', '.join(lists)}")
    return [dict(zip(lists, items, strict=True)) for items in zip(*lists.values(), strict=True)]


def _passage(value: Any) -> str:
    if isinstance(value, Mapping):  # its other fields, such as `isgold`, may give the answer away
        text = next((value[x] for x in _PASSAGE_FIELDS if value.get(x) is not None), None)
        if text is None:
            raise ValueError(
                f"has a passage with the fields {', '.join(value)}, but its text must be in one "
                f"of: {', '.join(_PASSAGE_FIELDS)}"
            )
        if isinstance(text, list):
            text = " ".join(map(as_trimmed_text, text))
        return "\n".join(as_trimmed_text(x) for x in (value.get("title"), text) if not is_blank(x))
    if isinstance(value, list) and len(value) == 2 and isinstance(value[1], list):
        return f"{as_text(value[0])}\n{''.join(map(as_text, value[1]))}"
    return as_text(value).strip()


def as_answers(value: Any) -> list[str]:
    """One answer, a list, SQuAD's records, or a list as pandas or NumPy print it in a CSV."""
    if is_blank(value):
        return []
    if isinstance(value, Mapping) and "text" in value:
        return as_answers(value["text"] if isinstance(value["text"], list) else [value["text"]])
    if isinstance(value, list):
        items = (x.get("text", x) if isinstance(x, Mapping) else x for x in value)
        return list(dict.fromkeys(as_text(x).strip() for x in items if not is_blank(x)))
    text = as_text(value).strip()
    if _LIST_OF_TEXTS.fullmatch(text):
        return as_answers(_listed_texts(text))
    if re.match(r"""\[?\{['"](text|answer_start)['"]:""", text):
        raise ValueError("holds SQuAD's records printed as text. Export JSONL or Parquet instead")
    return [text]


def check_unambiguous(answer: str, delimiter: str) -> None:
    """A table cannot say whether a value was text, a number in some format, or missing."""
    text = answer.strip()
    if re.fullmatch(r"\([0-9]+([.,][0-9]+)*\)|[0-9]+([.,][0-9]+)*-", text):
        doubt = "may be a negative number. Write it with a leading minus"
    elif delimiter == ";" and re.fullmatch(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}", text):
        doubt = "may have thousands or decimals. Leave out a thousands mark"
    elif text in ("NaN", "nan", "NA", "N/A", "n/a", "NULL"):
        doubt = "may mean that there is no answer. Leave the cell empty"
    elif _COLLECTION.fullmatch(text) and not _LIST_OF_TEXTS.fullmatch(text):
        doubt = "may be a list of answers. Export JSONL or Parquet, or list texts as ['3', '4']"
    else:
        return
    raise ValueError(
        f"is {text}, which {doubt}. For the whole file set benchmark.answer_format=text, "
        f"or write {[text]} to mean it as typed"
    )


def with_plain_number(cell: str) -> str | list[str]:
    """pandas writes 3.0 for 3 in a column with a gap, but a version 3.0 is typed so: both count."""
    text = cell.strip()
    if re.fullmatch(r"-?[0-9]+\.00?|-?[0-9](\.[0-9]+)?[eE][-+][0-9]{2}", text):
        return [as_text(Decimal(text)), text]
    return cell


def _listed_texts(text: str) -> list[str]:
    return [_unquoted(item) for item in re.findall(_QUOTED, text)]


def _unquoted(item: str) -> str:
    try:
        text = ast.literal_eval(item)
    except SyntaxError:
        raise ValueError(f"has a broken escape in {brief(item)}") from None
    return str(text.encode("utf-16", "surrogatepass").decode("utf-16"))  # JSON's pairs


def as_count(value: Any) -> int:
    """1.200 is refused: it is 1200 in some countries."""
    text = as_text(value).strip()
    if re.fullmatch(r"\d+([.,]00?)?|\d(\.\d+)?[eE]\+?\d\d?", text):
        number = Decimal(text.replace(",", "."))
        if number >= 1 and number == int(number):
            return int(number)
    raise ValueError(f"must be a whole number of at least 1, in plain digits; got {brief(value)}")


def label(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())
        for item in _joined_sessions(value)
    )


def as_messages(value: list[Any], may_be_from_arrow: bool) -> list[Message]:
    """From `role` and `content`, or ShareGPT's `from` and `value`; in one list or in sessions."""
    try:
        given = [_from_sharegpt(item) for item in _joined_sessions(value)]
        checked = checked_messages(given, "The conversation", may_be_from_arrow)
        messages = [
            {name: message[name] for name in _MESSAGE_FIELDS if name in message}
            | {"role": _role(message), "content": _content(message, number)}
            for number, message in enumerate(checked)
        ]
        _check_json(messages)
    except (ValueError, TypeError) as error:
        raise ValueError(f"is not a list of chat messages. {error}") from None
    return messages


def as_tools(value: Any) -> list[dict[str, Any]]:
    """A list of JSON schemas. Many data sets store the list, or each schema, as JSON text."""
    if isinstance(value, Unreadable):
        raise ValueError(value.cause)
    try:
        tools = tool_schemas(written_list(value) if isinstance(value, str) else value)
    except TypeError:
        raise ValueError(
            f"must be a list of JSON schemas; got {brief(value)}. "
            "To ignore the column, set benchmark.columns.tools=false"
        ) from None
    _check_json(tools)
    return tools


def _joined_sessions(value: list[Any]) -> list[Any]:
    return [item for part in value for item in (part if isinstance(part, list) else [part])]


def _from_sharegpt(item: Any) -> Any:
    if not isinstance(item, Mapping) or item.get("role") is not None or item.get("from") is None:
        return item
    if item["from"] not in list(_SHAREGPT_ROLES):
        raise ValueError(f"'from' is {brief(item['from'])}, not {', '.join(_SHAREGPT_ROLES)}.")
    said = {"content": item.get("value")}
    if item["from"] == "function_call":
        said = {"content": "", "tool_calls": item.get("value")}
    return {**item, "role": _SHAREGPT_ROLES[item["from"]], **said}


def _role(message: Message) -> str:
    """Templates know "user", and not "User"."""
    role = label(message["role"].strip())
    return role if role in _SHAREGPT_ROLES.values() else str(message["role"])


def _content(message: Message, number: int) -> Any:
    """Text. What a tool has returned as data stays so, for the template to print."""
    content = message["content"]
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    if content is None or isinstance(content, str):
        return content
    if not isinstance(content, list | Mapping):
        return as_text(content)
    if _role(message) in ("system", "user", "assistant"):
        raise ValueError(f"Message {number} must hold only text; got {brief(content)}.")
    return content


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _check_json(value: Any) -> None:
    """Results are keyed by a sample's JSON, and a tokenizer takes only valid text."""
    json.dumps(value, ensure_ascii=False).encode()
