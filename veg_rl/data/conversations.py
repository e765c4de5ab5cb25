"""Rows whose question and answer are a conversation, as LLaVA, Visual-CoT and ms-swift write them."""

import re
from dataclasses import replace
from typing import Any

from veg_rl.data.image_cells import image_cells
from veg_rl.data.rows import COLUMNS, CONVERSATION_COLUMNS, Row, listed
from veg_rl.data.tally import LeftOut, Unusable
from veg_rl.errors import InputError
from veg_rl.messages import Said

_NO_CALLS = {"tool_calls": None, "function_call": None}
_ASKS_FOR_A_BOX = re.compile(r"\s*Please (?:think step by step and )?provide the bounding box [^.]*\.\s*\Z")
_BOX_MARK = "###"  # in Visual-CoT, between the second image's path and its crop


def spelled_out(row: Row) -> Row:
    """Fill in `question` and `answer`. A row that is not one question on images raises `LeftOut`."""
    column = next((name for name in CONVERSATION_COLUMNS if row.has(name)), None)
    if any(map(row.has, COLUMNS["question"])):
        return row
    if column is None:
        # Beside any other name for the question, a `response` is likely a model's and not the gold one.
        question = next((name for name in ("query", "prompt") if row.has(name)), None)
        implied = {"question": row.cells[question]} if question else {}
        return _with(row, implied, row.cells.get("response") if question == "query" else None)

    turns = spoken(row, column)
    roles, implied = [role for role, _ in turns], {}
    if (crop := _visual_cot_crop(row)) and roles == ["user", "assistant"] * 2:
        implied = {"image": crop[0], "bboxs": crop[1]}
        turns = [("user", _ASKS_FOR_A_BOX.sub("", str(turns[0][1]))), turns[-1]]
    elif roles[:1] != ["user"]:
        raise LeftOut("no question")
    elif len(turns) > 2 and not has_answer(row):  # a later question may depend on an earlier one
        raise LeftOut("a conversation of several turns")
    if row.get("image") is None:
        implied |= _attached(row, column)
    elif "image" not in implied and isinstance(images := listed(row.get("image")), list):
        # ShareGPT and ms-swift list the images that the tool returned after the question's own.
        asked, *later = ((text or "").count("<image>") for _, text in turns)
        if asked and sum(later) and asked + sum(later) == len(images):
            implied["image"] = images[:asked]
    try:
        image_cells(_with(row, implied, None))
    except Unusable as error:
        raise LeftOut(error.kind) from None
    replied = len(turns) == 2 and turns[1][0] == "assistant"
    return _with(row, implied | {"question": turns[0][1]}, turns[1][1] if replied else None)


def has_answer(row: Row) -> bool:
    return any(map(row.has, COLUMNS["answer"]))


def spoken(row: Row, column: str) -> list[tuple[str, str | None]]:
    """Each message but the system's, as its role and its text, in which several images keep their places."""
    return [
        (said.role, None if said.content is None else "".join(said.texts("<image>" * (len(said.images) > 1))))
        for said in _messages(row, column)
    ]


def _attached(row: Row, column: str) -> dict[str, Any]:
    """The images and videos that are parts of the first message, as cells."""
    first = _messages(row, column)[0]
    images, videos = first.images, list(filter(None, first.videos))
    if any(images) and videos:
        raise LeftOut("images beside a video")
    return {"image": images} if any(images) else {"videos": videos} if videos else {}


def _messages(row: Row, column: str) -> list[Said]:
    try:
        # An item needs only what was said, and tables keep calls in many forms.
        messages = [Said.model_validate(own | _NO_CALLS) for own in listed(row.cells[column])]
    except (TypeError, ValueError):
        raise InputError(f"`{column}` must be a list of messages, each with a `role` and `content`") from None
    for said in messages:
        if said.role not in ("system", "user", "assistant", "tool"):
            cause = f"the unknown role {said.role!r}" if said.role else "no `role`"
            raise InputError(f"`{column}` has a message with {cause}")
    return [said for said in messages if said.role != "system"]


def _with(row: Row, implied: dict[str, Any], answer: Any) -> Row:
    gold = {} if answer is None or has_answer(row) else {"answer": answer}
    return replace(row, cells=row.cells | implied | gold)


def _visual_cot_crop(row: Row) -> tuple[str, str] | None:
    match row.cells.get("image"):
        case [str(whole), str(cut)] if cut.startswith(whole + _BOX_MARK):
            return whole, cut.removeprefix(whole + _BOX_MARK)
    return None
