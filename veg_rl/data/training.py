"""The training sets of DeepEyes, Pixel-Reasoner, Mini-o3 and Visual-CoT.

They are large and mixed, and users cannot fix them, so an unusable row is counted and left out.
"""

import re
from dataclasses import replace
from typing import Any

from veg_rl.data.choices import LETTER, Asked, read_question, untagged
from veg_rl.data.conversations import spoken
from veg_rl.data.image_cells import image_cells, with_named_images
from veg_rl.data.layouts import recognise
from veg_rl.data.rows import Row, blank, listed, nested, text
from veg_rl.data.tally import LeftOut, Tally, Unusable
from veg_rl.data.wording import REPLY_MARKUP, take_apart, without_placeholder, without_reply_format
from veg_rl.errors import InputError

DEEPEYES_FILES = (
    "data_0.1.2_visual_toolbox_v2.parquet",
    "data_thinklite_reasoning_acc.parquet",
    "data_v0.8_visual_toolbox_v2.parquet",
)
MINI_O3_FOLDERS = ("VisualProbe_train", "DeepEyes_train_4K")
_MINI_O3_SOURCES = ("visual_probe_train", "deepeyes_train")


def is_verl(row: Row) -> bool:
    """The layout of the trainer that DeepEyes builds on."""
    return row.has("prompt", "reward_model")


def is_mini_o3_training(row: Row) -> bool:
    return row.has("problem") and row.cells.get("data_source") in _MINI_O3_SOURCES


def is_training(row: Row) -> bool:
    """Pixel-Reasoner's copy of V* has the columns of its training set, and must lose no row."""
    pixel_reasoner = row.has("qid", "is_video") and recognise(row) is None
    visual_cot = row.has("bboxs", "dataset")
    return is_verl(row) or is_mini_o3_training(row) or pixel_reasoner or visual_cot


def read_training(row: Row, tally: Tally) -> Asked:
    """The row's question without its authors' instructions to the model. It may raise `LeftOut`."""
    try:
        images = image_cells(row)
        question = _user_message(row) if is_verl(row) else row.get("question")
        row = with_named_images(
            replace(row, cells=row.cells | {"question": question}), images, len(images.cells)
        )
    except Unusable as error:
        raise LeftOut(error.kind) from None
    if images.unread:
        raise LeftOut("images or videos in several columns")
    question = row.get("question")
    gold = nested(row, "reward_model", "ground_truth") if is_verl(row) else row.get("answer")
    if blank(question) or not (question := _plain(row, text(question, "question"))):
        raise LeftOut("no question")
    if not (answers := _answers(gold)):
        raise LeftOut("no answer")
    try:
        cells = row.cells | {"question": question, "answer": answers[0]}
        asked = read_question(replace(row, cells=cells), tally)
        if asked.options or row.get("options") is not None or not LETTER.fullmatch(asked.answer):
            return asked if asked.options else asked._replace(other_answers=tuple(answers[1:]))
    except InputError:
        if row.get("options") or row.has("a", "b"):  # they are not in the question, so it cannot stand alone
            raise
    tally.add("kept as free text, as the answer singles out no option in the question", row)
    return Asked(question, (), answers[0], tuple(answers[1:]))


def _user_message(row: Row) -> Any:
    """The user's message in `prompt`. The question under `extra_info` lacks the options of chart items."""
    if not isinstance(prompt := listed(row.cells["prompt"]), list):
        return prompt
    turns = spoken(row, "prompt")
    if len(turns) > 1:
        raise LeftOut("a conversation of several turns")
    return turns[0][1] if turns else None


def _plain(row: Row, prompt: str) -> str:
    head, label, rest = f"\n{without_placeholder(prompt)}".partition("\nQuestion:")
    # Any other text before that word may be a passage that the question is about.
    instructs = REPLY_MARKUP.search(head) or row.cells.get("data_source") == "thinklite_eureka"
    question = without_reply_format(rest if label and (instructs or not head) else head + label + rest)
    if not REPLY_MARKUP.search(question):
        return question
    bare = nested(row, "extra_info", "question")
    bare = "" if blank(bare) else without_placeholder(text(bare, "extra_info.question"))
    keeps_options = take_apart(bare) or not take_apart(question)
    if bare and bare in question and keeps_options and not REPLY_MARKUP.search(bare):
        return bare
    raise LeftOut("instructions on the reply's format that cannot be told from the question")


def _answers(gold: Any) -> list[str]:
    """Pixel-Reasoner boxes each accepted answer, or a list of them as Python prints it."""
    answers = []
    for entry in gold if isinstance(gold, list) else [gold]:
        answer = "" if blank(entry) else untagged(text(entry, "answer"))
        inner = listed(answer) if re.match(r"""\[\s*['"]""", answer) else None  # [0, 1] is an interval
        if isinstance(inner, list):
            answers += _answers(inner)
        elif answer and answer != r"\boxed{}":
            answers.append(answer)
    return list(dict.fromkeys(answers))
