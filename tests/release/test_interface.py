"""A program that was written against the latest release still runs. Additions are allowed."""

import inspect

import pytest

from tests.release import interface
from tests.release.releases import PROJECT, PROMISED, each_promised

_POSITIONAL = ("positional_only", "positional_or_keyword")
_VARIADIC = ("var_positional", "var_keyword")


def broken_calls(old, new, free_defaults=()):
    """Why a call that fitted the `old` parameters might fail with the `new`, or mean otherwise."""
    by_name = {item["name"]: item for item in new}
    in_order = [item for item in new if item["kind"] in _POSITIONAL]
    problems, matched = [], []
    for place, before in enumerate(old):
        name, kind = before["name"], before["kind"]
        if kind in _VARIADIC:
            if not any(item["kind"] == kind for item in new):
                problems.append(f"The variadic {name} is gone.")
            continue
        at_place = in_order[place] if place < len(in_order) else None
        now = at_place if kind == "positional_only" else by_name.get(name)
        matched.append(now)
        if now is None:
            problems.append(f"{name} is gone.")
        elif now["kind"] not in (kind, "positional_or_keyword"):
            problems.append(f"{name} has become {now['kind']}.")
        elif kind in _POSITIONAL and now is not at_place:
            problems.append(f"{name} has moved.")
        elif "default" in before and "default" not in now:
            problems.append(f"{name} has lost its default.")
        elif "default" in before and before["default"] != now["default"]:
            problems += [f"{name} has another default."] * (name not in free_defaults)
    for item in new:
        if item not in matched and "default" not in item and item["kind"] not in _VARIADIC:
            problems.append(f"{item['name']} is new and required.")
    return problems


@pytest.mark.parametrize(
    "new, problems",
    [
        (lambda a, b=1, *, c=2: None, []),
        (lambda a=0, b=1, d=3, c=2, *, e=4, **more: None, []),
        (lambda a, *, c=2: None, ["b is gone."]),
        (lambda a, d=0, b=1, *, c=2: None, ["b has moved."]),
        (lambda a, *, b=1, c=2: None, ["b has become keyword_only."]),
        (lambda a, /, b=1, *, c=2: None, ["a has become positional_only."]),
        (lambda a, b, *, c=3: None, ["b has lost its default.", "c has another default."]),
        (lambda a, b=1, *, c=2, d: None, ["d is new and required."]),
    ],
)
def test_the_comparison_tells_additions_from_breaks(new, problems):
    old = interface.parameters(lambda a, b=1, *, c=2: None)
    assert broken_calls(old, interface.parameters(new)) == problems


@each_promised("names")
def test_a_public_name_keeps_its_arguments_and_members(name, record):
    assert name in interface.public_names()
    value = interface.public_names()[name]
    if "parameters" in record:
        assert broken_calls(record["parameters"], interface.parameters(value)) == []
    if "bases" in record:
        assert set(record["bases"]) <= set(interface.bases(value))
        members = _with_inherited(PROMISED["names"], record)
        problems = {key: _member_problems(value, key, old) for key, old in members.items()}
        assert {key: found for key, found in problems.items() if found} == {}


def _with_inherited(names, record):
    bases = [names[base] for base in record["bases"] if base in names]
    farthest_first = sorted([*bases, record], key=lambda owner: len(owner["bases"]))
    return {key: member for owner in farthest_first for key, member in owner["members"].items()}


def _member_problems(cls, name, old):
    static = inspect.getattr_static(cls, name, None)
    annotated = any(name in inspect.get_annotations(owner) for owner in cls.__mro__)
    if not (hasattr(cls, name) or annotated or hasattr(interface.examples().get(cls), name)):
        return ["It is gone."]
    if "parameters" not in old:
        if inspect.isfunction(static):
            return ["It has become a method."]
        read_only = isinstance(static, property) and static.fset is None
        return ["It cannot be set."] if read_only and old["kind"] == "settable attribute" else []
    if not callable(getattr(cls, name, None)):
        return ["It is no longer a method."]
    if old["kind"] == "class method" and inspect.isfunction(static):
        return ["It needs an instance."]
    free = ["batch_size"] if cls.__name__ == "KVPressPipeline" else []
    return broken_calls(old["parameters"], interface.method_parameters(cls, name), free)


@each_promised("commands")
def test_a_command_keeps_its_flags_and_choices(name, record):
    assert set(record) <= set(interface.flags(name))


def test_every_extra_can_still_be_asked_for():
    assert set(PROMISED["extras"]) <= set(PROJECT["optional-dependencies"])


@each_promised("configs")
def test_a_config_keeps_its_keys_and_their_defaults(name, record):
    assert name in interface.configs()
    now = dict(_leaves(interface.configs()[name]))
    for key, value in _leaves(record):
        if value == {}:  # a place for the user's keys, which may have gained some
            assert any(other.startswith(key) for other in now), f"{key} is gone."
            continue
        assert key in now, f"{key} is gone."
        if value != "???":  # a required key may gain a default
            assert now[key] == value, f"{key} has another default."


def _leaves(node, path="."):
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from _leaves(value, f"{path}{key}.")
    else:
        yield path, node


@each_promised("benchmarks")
def test_a_benchmark_keeps_the_arguments_that_its_config_leaves_out(name, record):
    assert broken_calls(record, interface.benchmarks()[name]) == []
