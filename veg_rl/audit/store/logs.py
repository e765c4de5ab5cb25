"""Other programs' logs of rollouts, each read into OpenAI-style messages with what it says of its item."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from json import JSONDecoder
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from veg_rl.data.formats import json_items
from veg_rl.data.rows import CONVERSATION_COLUMNS, listed
from veg_rl.errors import InputError
from veg_rl.messages import Said

_ROLES = ("system", "user", "assistant", "tool")
_CHATML = re.compile(r"<\|im_start\|>(\w+)\n(.*?)(?:<\|im_end\|>|\Z)", re.DOTALL)
# verl decodes without special tokens, so only the roles' names are left of the template.
_PROMPT = re.compile(r"(?:system\n(.*?)\n)?user\n(.*)\nassistant\n(.*)", re.DOTALL)
_RESULT = re.compile(r"(?:\n|(?<=[>`]))(?:user|tool)\n(.*?)\n?assistant\n", re.DOTALL)


@dataclass(frozen=True)
class Logged:
    """One rollout. What its log does not say is None."""

    messages: list[Said]
    id: Any = None
    question: Any = None
    images: Sequence[Any] = ()  # of the question, and then of any results
    gold: Any = None
    step: int | None = None  # of the training

    @classmethod
    def of(cls, row: Any) -> Self:
        if isinstance(row, list | tuple):  # Qwen-Agent's messages, or the Responses API's items
            return cls(_read(row))
        if not isinstance(row, Mapping) or (messages := _messages_in(row)) is None:
            raise InputError("expected a list of `messages`, or a row of verl's or ms-swift's log")
        images = _first(row, "image", "images")
        step = str(row.get("step"))
        return cls(
            messages,
            None if row.get("object") == "response" else row.get("id"),
            row.get("question"),
            () if images is None else images if isinstance(images, list | tuple) else [images],
            _first(row, "answer", "gts", "solution"),
            int(step) if re.fullmatch("[0-9]{1,9}", step) else None,
        )


def rows_in(source: Path) -> Iterator[tuple[Path, str, Any]]:
    """Each rollout's row, with its file and place. A folder holds a `STEP.jsonl` for each step."""
    numbered = [path for path in source.glob("*.jsonl") if path.stem.isdecimal()]
    if source.is_dir() and not numbered:
        raise InputError(f"{source} is a folder with no file such as 1.jsonl; give the log's file")
    for path in sorted(numbered, key=lambda path: int(path.stem)) or [source]:
        try:
            yield from ((path, place, row) for place, row in _rows(path))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    # Numbers stay numbers here, since a call's arguments are written out again.
    values = enumerate(json_items(path, JSONDecoder()), 1)
    for one_rollout, own in groupby(values, lambda each: each[1][1] and _is_message(each[1][2])):
        if one_rollout:  # the file's first array was not a list of rows
            yield "line 1", [value for _, (*_, value) in own]
            continue
        for number, (line, in_array, row) in own:
            place = f"row {number}" if in_array else f"line {line}"
            if isinstance(row, dict) and isinstance(row.get("completion"), list) and "step" in row:
                yield from ((f"{place}, rollout {n}", each) for n, each in enumerate(_unzipped(row), 1))
            else:
                yield place, row


def _is_message(value: Any) -> bool:
    with suppress(InputError):
        return isinstance(value, dict) and bool(_read([value]))
    return False


def _unzipped(row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """ms-swift logs a step as one row, whose fields are lists."""
    count = len(row["completion"])
    columns = {name: own for name, own in row.items() if isinstance(own, list) and len(own) == count}
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def _messages_in(row: Mapping[str, Any]) -> list[Said] | None:
    said = _first(row, *reversed(CONVERSATION_COLUMNS), "pred_output")
    system = _first(row, "system", "instructions")
    opening = [Said(role="system", content=system)] if system and isinstance(system, str) else []
    match {**row, "said": said.tolist() if hasattr(said, "tolist") else listed(said)}:
        case {"said": [*given]}:
            messages = _read(given)
            return messages if messages and messages[0].role == "system" else opening + messages
        case {"input": str(prompt), "output": str(reply)}:
            return _from_verl(prompt, reply)
        case {"input": [*asked], "output": [*replied]}:
            return opening + _read([*asked, *replied])
        case {"prompt": str(prompt), "completion": str(reply)}:
            return _from_chatml(prompt, reply)
    return None


def _first(row: Mapping[str, Any], *names: str) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _read(messages: Sequence[Any]) -> list[Said]:
    def read(message: Any) -> Said:
        with suppress(ValidationError):
            said = Said.model_validate(message.model_dump() if isinstance(message, BaseModel) else message)
            if said.role in _ROLES and not said.has_unknown_parts:
                return said
        raise InputError(f"not an OpenAI-style message: {str(message)[:80]}")

    return list(map(read, messages))


def _from_verl(prompt: str, reply: str) -> list[Said]:
    if not (found := _PROMPT.fullmatch(prompt)):
        raise InputError("`input` is not a prompt in Qwen's chat template, the only one that is read as text")
    system, user, opening = found.groups()
    first, *rest = _RESULT.split(reply)
    texts = [("system", system)] * (system is not None) + [("user", user), ("assistant", first)]
    for result, turn in zip(rest[::2], rest[1::2], strict=True):
        texts += [("user", result), ("assistant", turn.removeprefix(opening))]
    return [Said(role=role, content=text) for role, text in texts]


def _from_chatml(prompt: str, reply: str) -> list[Said]:
    """The prompt holds all turns but the last, and ends with the template's opening of that one."""
    *earlier, (role, opening) = _CHATML.findall(prompt) or [("", "")]
    if role != "assistant":
        raise InputError("`prompt` is not in Qwen's chat template, the only one that is read as text")
    texts = [(role, text.removeprefix(opening * (role == "assistant"))) for role, text in earlier]
    texts.append(("assistant", reply.removeprefix(opening).partition("<|im_end|>")[0]))
    return _read([{"role": role, "content": text} for role, text in texts])
