"""Rollouts recorded elsewhere, as OpenAI-style messages: reading them, and finding their items."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from json import JSONDecoder
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self

from pydantic import ValidationError

from veg_rl.audit.levels.replay import IMAGE, Recording
from veg_rl.data.formats import json_items
from veg_rl.data.rows import COLUMNS, column_name
from veg_rl.errors import InputError
from veg_rl.matching import normalised
from veg_rl.messages import Said
from veg_rl.nouns import Sample

_MARKER = re.compile(r"<image>|<video>|<\|vision_start\|>(?:<\|(?:image|video)_pad\|>)+<\|vision_end\|>")
_SIDES = {"system": "system", "assistant": "assistant", "user": "user", "tool": "user"}
_LABEL = r"[(\[]?([A-Za-z])(?:[.):\]]| -)"
_LETTERED = rf"(?<![\w.]){_LABEL}\s*"


def load_recordings(path: Path, samples: Sequence[Sample], own: bool) -> list[Recording]:
    """Each row's `messages`, with the item of its `id`, or else of its `question` and `image`.

    If the items are the file's `own`, each row needs a gold answer apart from what the model said.
    """
    by_id = {sample.id: sample for sample in samples}
    by_question = defaultdict(list)
    for sample in samples:
        by_question[normalised(sample.question.text)].append(sample)
    recordings, repeats = [], Counter[str]()
    for place, row in _rows(path):
        try:
            if own and isinstance(row, dict) and not {*map(column_name, row)} & {*COLUMNS["answer"]}:
                raise InputError("`answer` is missing; add the gold answer, or give the items as --data")
            recording = _recording(row, by_id, by_question)
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        name = recording.sample.id
        repeats[name] += 1
        if repeats[name] > 1:
            recording = replace(recording, sample=replace(recording.sample, id=f"{name}#{repeats[name]}"))
        recordings.append(recording)
    if not recordings:
        raise InputError(f"{path} holds no trajectories")
    return noting_images(recordings)


def noting_images(recordings: Sequence[Recording]) -> list[Recording]:
    """Note in each recording whether whatever saved these kept the images of results."""
    results = [result for recording in recordings for own in recording.results for result in own]
    shown = not results or any(IMAGE in result for result in results)
    return [replace(recording, shows_images=shown) for recording in recordings]


def _rows(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        # Numbers stay numbers here, since a call's arguments are written out again.
        for number, (line, in_array, row) in enumerate(json_items(path, JSONDecoder()), 1):
            yield f"row {number}" if in_array else f"line {line}", row
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _recording(row: Any, by_id: Mapping[str, Sample], by_question: Mapping[str, list[Sample]]) -> Recording:
    listed = row.get("messages", row.get("pred_output")) if isinstance(row, dict) else None
    if not isinstance(listed, list):
        raise InputError("expected an object with a list of `messages`")
    transcript = Transcript.of(read_messages(listed))
    if row.get("id") is not None:
        if str(row["id"]) not in by_id:
            raise InputError(f"the data has no item with the id {str(row['id'])!r}")
        candidates = [by_id[str(row["id"])]]
    else:
        candidates = by_question.get(normalised(str(row.get("question"))), [])
    return transcript.about(_only(candidates, str(row.get("image")), transcript.prompt))


@dataclass(frozen=True)
class Transcript:
    """A rollout's messages, before its item is known. The fields are as in a `Recording`."""

    system: str | None
    prompt: str
    said: tuple[tuple[Said, ...], ...]
    results: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, listed: Sequence[Said]) -> Self:
        said: list[tuple[str, Any]] = []
        for role, run in groupby(listed, lambda own: _SIDES[own.role]):  # several calls, or their results
            messages = tuple(map(_with_markers, run))
            said.append((role, messages if role == "assistant" else tuple(each.text for each in messages)))
        system = "\n".join(said.pop(0)[1]) if said and said[0][0] == "system" else None
        prompt = "\n".join(said.pop(0)[1]) if said and said[0][0] == "user" else ""
        if not said or any(role != ("assistant", "user")[index % 2] for index, (role, _) in enumerate(said)):
            raise InputError("after the question, the assistant's messages must alternate with their results")
        turns, results = (tuple(content for _, content in said[first::2]) for first in (0, 1))
        return cls(system, prompt, turns, results)

    def about(self, sample: Sample, *, asks: bool = False) -> Recording:
        """`asks` says that the prompt is known to hold the item's question."""
        prompt, sample = self.prompt, _as_shown(sample, self.prompt)
        asks = asks or normalised(sample.question.text) in normalised(prompt.replace(IMAGE, " "))
        whole = asks and (sample.free_text or _order(sample, prompt) is not None)
        if (shown := prompt.count(IMAGE)) > 1 and shown != (count := len(sample.question.photos)):
            raise InputError(f"the question shows {shown} images, and item {sample.id!r} has {count}")
        return Recording(sample, self.system, prompt if whole else None, self.said, self.results)


def read_messages(listed: Sequence[Any]) -> list[Said]:
    def read(message: Any) -> Said:
        with suppress(ValidationError):
            if (said := Said.model_validate(message)).role in _SIDES and not said.has_unknown_parts:
                return said
        raise InputError(f"not an OpenAI-style message: {str(message)[:80]}")

    return list(map(read, listed))


def _with_markers(said: Said) -> Said:
    return said.model_copy(update={"content": _MARKER.sub(IMAGE, "".join(said.texts(IMAGE, IMAGE)))})


def _only(candidates: Sequence[Sample], image: str, prompt: str) -> Sample:
    """Pick the one item: benchmarks ask a question of many images, and HR-Bench asks each in four orders."""
    if len(candidates) > 1:
        same_image = [s for s in candidates if Path(s.question.photo.path).name == Path(image).name]
        candidates = same_image or candidates
    if len(candidates) > 1:
        candidates = [s for s in candidates if _order(s, prompt) == s.question.letters]
    if len(candidates) != 1:
        raise InputError("its question does not single out one item of the data; give the item's `id`")
    return candidates[0]


def _order(sample: Sample, prompt: str) -> tuple[str, ...] | None:
    """The letter that each of the item's options has in the prompt."""
    letters = []
    for own, option in zip(sample.question.letters, sample.question.options, strict=True):
        text = _LETTERED + r"\s+".join(map(re.escape, option.removesuffix(".").split()))
        # `red` is not the start of `red car`, though other text may follow the last option.
        ends = (rf"(?=[.,;]?\s*(?:$|{_LABEL.replace('([A-Za-z])', '[A-Za-z]')}\s))", r"(?!\w)")
        whole, started = (re.findall(text + end, prompt, re.MULTILINE | re.IGNORECASE) for end in ends)
        found = [letter.upper() for letter in whole or started]
        letters.append(own if own in found else found[0] if found else "")
    return tuple(letters) if tuple(sorted(letters)) == sample.question.letters else None


def _as_shown(sample: Sample, prompt: str) -> Sample:
    """The item with its options in the prompt's order, because evaluation scripts may shuffle them."""
    if sample.free_text:
        return sample
    if (order := _order(sample, prompt)) is None:
        listing = prompt.replace(sample.question.text, "")
        if {"A", "B"} <= {letter.upper() for letter in re.findall(_LETTERED, listing)}:
            raise InputError(f"its prompt lists other options than those of item {sample.id!r}")
        places = [listing.rfind(option) for option in sample.question.options]
        if -1 not in places and places != sorted(places):
            raise InputError("its prompt has the options in another order, and their letters cannot be read")
        return sample
    options = tuple(sample.question.options[order.index(letter)] for letter in ascii_uppercase[: len(order)])
    return replace(sample, question=replace(sample.question, options=options), answer=order[sample.gold])
