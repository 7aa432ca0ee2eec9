"""RepoQA: is the function that the model quoted the one that was described?"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from kvcomp.evaluation.benchmarks.metrics import Details, Metric, detail

FUNCTION_NODES = {
    "cpp": "function_definition",
    "go": "function_declaration",
    "java": "method_declaration",
    "python": "function_definition",
    "rust": "function_item",
    "typescript": "function_declaration",
}
_FENCED = re.compile(r"^```\w*\s*\n(.*?)^```", re.DOTALL | re.MULTILINE)
_THRESHOLD = 0.8


@cache
def _parser(language: str) -> Any:
    from tree_sitter import Language, Parser

    if language not in FUNCTION_NODES:
        raise ValueError(f"the language {language!r} is not one of {', '.join(FUNCTION_NODES)}")
    grammar = import_module(f"tree_sitter_{language}")
    load = grammar.language_typescript if language == "typescript" else grammar.language
    return Parser(Language(load()))


def _functions(code: str, language: str) -> Iterator[str]:
    waiting = [_parser(language).parse(code.encode(errors="replace")).root_node]
    while waiting:
        node = waiting.pop()
        if node.type == FUNCTION_NODES[language] and (language != "cpp" or _is_free(node)):
            yield node.text.decode(errors="replace")
        waiting += reversed(node.children)


def _is_free(function: Any) -> bool:
    """In C++ only a function with a plain name counts, not `Class::method`."""
    declarator = function.child_by_field_name("declarator")
    if declarator is None or declarator.type != "function_declarator":
        return False
    return bool(declarator.child_by_field_name("declarator").type == "identifier")


def _quoted(prediction: str, language: str) -> str:
    blocks = _FENCED.findall(prediction.strip())
    functions = (function for block in blocks for function in _functions(block, language))
    return next(functions, blocks[0] if blocks else prediction)


def _score(prediction: str, references: Sequence[Any], details: Details) -> float:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    words = _quoted(prediction, detail(details, "lang")).split()

    def similarity(function: str) -> float:
        smoothing = SmoothingFunction().method4
        return float(sentence_bleu([function.split()], words, smoothing_function=smoothing))

    closest = max(detail(details, "functions"), key=similarity)
    return float(closest in references and similarity(closest) >= _THRESHOLD)


REPOQA = Metric(_score, ("nltk", "tree_sitter", *(f"tree_sitter_{x}" for x in FUNCTION_NODES)))
