"""The text of a call: finding it in a turn, reading it and writing it. Model text is only ever parsed."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from string import Template
from typing import Any

import json5

from veg_rl.agent.dialect import CallSyntax, Dialect, Function
from veg_rl.images import Box
from veg_rl.markup import read_xml_call, write_xml_call

_NUMBER = r"([-+]?(?:\d+(?:\.\d*)?|\.\d+))"
_FOUR_NUMBERS = re.compile(r"[\[(]?\s*" + r"(?:\s*,\s*|\s+)".join([_NUMBER] * 4) + r"\s*[\])]?")
_FENCED = re.compile(r"```(?:python3?|py)?[ \t]*\n?(.*?)(?:```|\Z)", re.DOTALL)
_LONGEST_CALL = 4096  # characters; the JSON5 parser is slow


class MalformedCall(ValueError):
    """A call that the model wrote wrongly. The message goes back to it as the tool's reply."""


def acts_of(dialect: Dialect, text: str) -> str:
    """The turn with its reasoning blanked, and every call in the dialect's main tags. Offsets stay valid."""
    syntax, acts = dialect.call, dialect.reasoning.blanked(text)
    for begin, end in syntax.other_tags:
        acts = acts.replace(begin, syntax.open.ljust(len(begin))).replace(end, syntax.close.rjust(len(end)))
    return acts


def find_calls(dialect: Dialect, text: str) -> list[str]:
    """What follows the opening tag of each call that is to run. Calls inside reasoning do not count."""
    attempts = acts_of(dialect, text).split(dialect.call.open)[1:]
    return {"all": attempts, "first": attempts[:1], "last": attempts[-1:]}[dialect.call.per_turn]


def first_call_offset(dialect: Dialect, text: str) -> int | None:
    """Where the turn's first call begins. What comes before is the model's reasoning."""
    offset = acts_of(dialect, text).find(dialect.call.open)
    return None if offset < 0 else offset


def reasoning_of(dialect: Dialect, text: str) -> str:
    """What a turn says before its first call, or else before its answer."""
    end = first_call_offset(dialect, text)
    return text.rsplit(dialect.answer.prefix, 1)[0] if end is None else text[:end]


def read_name(syntax: CallSyntax, attempt: str, known: Collection[str] = ()) -> tuple[str, Any] | None:
    """The tool that a call names, with its arguments. None if it names none, or cannot be read.

    Where calls are not of named functions, a `known` tool is called as `NAME: ARGUMENTS`.
    """
    body, closed, _ = attempt.partition(syntax.close)
    if not closed or len(body) > _LONGEST_CALL:
        return None
    name, _, rest = body.partition(":")
    if syntax.own_name is None and name.strip() in known:
        return name.strip(), rest
    with suppress(MalformedCall):
        call = read_xml_call(body) if syntax.function and syntax.function.xml else _json_object(body)
        if call and isinstance(call.get("name"), str):
            return call["name"], call.get("arguments") or {}
    return None


def read_arguments(arguments: Any) -> dict[str, Any]:
    """Some models write them as a string that holds JSON."""
    if isinstance(arguments, str):
        return _json_object(arguments)
    if not isinstance(arguments, dict):
        raise MalformedCall("the arguments are not a JSON object")
    return arguments


def read_call(syntax: CallSyntax, attempt: str) -> tuple[list[float], int]:
    """The coordinates of a call of the dialect's own tool, and the index of the image that they refer to."""
    body = _body(syntax, attempt)
    if len(body) > _LONGEST_CALL:
        raise MalformedCall("the call is too long")
    if syntax.function is None:
        return read_region(syntax, body)
    return _region(syntax.function, _own_arguments(syntax.function, body), syntax.function.required)


def read_region(syntax: CallSyntax, arguments: Any) -> tuple[list[float], int]:
    """As `read_call`, from the arguments of a named tool. Only the box is required of them."""
    if syntax.function is not None:
        return _region(syntax.function, read_arguments(arguments), ())
    if (match := _FOUR_NUMBERS.fullmatch(str(arguments).strip())) is None:
        raise MalformedCall("a box is four numbers")
    return _coordinates([float(number) for number in match.groups()]), 0


def read_program(syntax: CallSyntax, attempt: str) -> str:
    """The Python, without the Markdown fence that may be around it."""
    body = _body(syntax, attempt)
    fenced = _FENCED.search(body)
    return fenced[1] if fenced else body


def _body(syntax: CallSyntax, attempt: str) -> str:
    body, closed, _ = attempt.partition(syntax.close)
    if not closed:
        raise MalformedCall("the call is not closed")
    return body


def _own_arguments(function: Function, body: str) -> Any:
    arguments: Any = read_xml_call(body) if function.xml else _json_object(body)
    if arguments is None:
        raise MalformedCall(f"the call does not begin with <function={function.name}>")
    if function.name is not None:
        if arguments.get("name") != function.name:
            raise MalformedCall(f"the only tool is {function.name}")
        arguments = arguments.get("arguments")
        if isinstance(arguments, str):
            arguments = _json_object(arguments)
    return arguments


def _region(function: Function, arguments: Any, required: Sequence[str]) -> tuple[list[float], int]:
    for key in (function.box, *required):
        if not isinstance(arguments, dict) or key not in arguments:
            raise MalformedCall(f"the argument {key} is missing")
    source = _source(function, arguments[function.source]) if function.source in arguments else 0
    return _coordinates(arguments[function.box]), source


def _source(function: Function, value: Any) -> int:
    """The image's index: 0 for the question's, then each crop."""
    if function.source_names is not None:
        original, crop = function.source_names
        before, _, after = Template(crop).substitute(crop="\0").partition("\0")
        numbered = re.fullmatch(rf"{re.escape(before)}([0-9]{{1,6}}){re.escape(after)}", str(value))
        if value != original and numbered is None:
            raise MalformedCall(f"{function.source} must be {original} or {before}<number>{after}")
        return int(numbered[1]) if numbered else 0
    if type(value) is not int and not (type(value) is float and value.is_integer()):
        raise MalformedCall(f"{function.source} must be a whole number")
    return int(value) - function.counts_from if value > 0 else int(value)


def _json_object(text: str) -> dict[str, Any]:
    for parse in (json.loads, json5.loads):
        try:
            if isinstance(parsed := parse(text), dict):
                return parsed
        except (ValueError, RecursionError):
            continue
    raise MalformedCall("the call is not a JSON object")


def _coordinates(value: Any) -> list[float]:
    numbers = isinstance(value, list) and all(type(v) in (int, float) and abs(v) < 1e9 for v in value)
    if not numbers or len(value) != 4:
        raise MalformedCall("a box is four numbers")
    return [float(v) for v in value]


def write_call(
    syntax: CallSyntax, coordinates: Sequence[float], tool: str | None = None, image: int = 0
) -> str:
    """A call of the dialect's own tool, or of a named one. It names the `image` if the dialect can."""
    numbers = {name: f"{value:g}" for name, value in zip(Box._fields, coordinates, strict=True)}
    body, function = Template(syntax.written).substitute(numbers), syntax.function
    if function is None and tool:
        return write_named(syntax, tool, ", ".join(numbers.values()) if syntax.program else body)
    if function is None or not (tool or image):
        return syntax.open + body + syntax.close
    arguments = _own_arguments(function, body)
    if tool:
        arguments = {key: value for key, value in arguments.items() if key in (function.box, function.source)}
    if function.source and syntax.names_images:
        arguments[function.source] = image + function.counts_from
    return write_named(syntax, tool or function.name, arguments)


def write_named(syntax: CallSyntax, name: str | None, arguments: dict[str, Any] | str) -> str:
    if syntax.function is None or syntax.function.name is None or isinstance(arguments, str):
        body = (f"{name}: " if name else "") + (
            arguments if isinstance(arguments, str) else json.dumps(arguments)
        )
    elif syntax.function.xml:
        body = f"\n{write_xml_call(str(name), arguments)}\n"
    else:
        body = f"\n{json.dumps({'name': name, 'arguments': arguments})}\n"
    return syntax.open + body + syntax.close
