"""Rollouts recorded elsewhere: their turns and results, and the items that they are about."""

import binascii
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self

from PIL import Image

from veg_rl.audit.levels.replay import IMAGE, Recording
from veg_rl.audit.store.logs import Logged, rows_in
from veg_rl.data.choices import untagged
from veg_rl.data.rows import COLUMNS, column_name, shown
from veg_rl.errors import InputError, brief
from veg_rl.images import digest_of
from veg_rl.matching import matches, normalised
from veg_rl.messages import Said
from veg_rl.nouns import Sample

# ms-swift writes a run of image tokens as [151655 * 256].
_MARKER = re.compile(
    r"<image>|<video>|<\|vision_start\|>(?:<\|(?:image|video)_pad\|>|\[\d+ \* \d+\])+<\|vision_end\|>"
)
_SIDES = {"system": "system", "assistant": "assistant", "user": "user", "tool": "user"}
_LABEL = r"[(\[]?([A-Za-z])(?:[.):\]]| -)"
_LETTERED = rf"(?<![\w.]){_LABEL}\s*"


def load_recordings(
    source: Path, samples: Sequence[Sample], own: bool, limit: int | None = None
) -> list[Recording]:
    """Each row's messages with its item. Of a training's log, `limit` takes the first of every step.

    If the items are the file's `own`, each row needs a gold answer apart from what the model said.
    """
    finder, recordings = _Finder(samples), []
    repeats, taken = Counter[str](), Counter[int | None]()
    for path, place, row in rows_in(source):
        try:
            if own and isinstance(row, dict) and not {*map(column_name, row)} & {*COLUMNS["answer"]}:
                raise InputError("`answer` is missing; add the gold answer, or give the items as --data")
            logged = Logged.of(row)
            if taken[logged.step] == limit:
                continue
            transcript = Transcript.of(logged.messages)
            recording = transcript.about(finder.item_of(logged, transcript.prompt, path.parent))
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        name = recording.sample.id
        repeats[name] += 1
        taken[logged.step] += 1
        sample = replace(recording.sample, id=name + f"#{repeats[name]}" * (repeats[name] > 1))
        recordings.append(replace(recording, sample=sample, step=logged.step))
    if not recordings:
        raise InputError(f"{source} holds no trajectories")
    return noting_images(recordings)


def noting_images(recordings: Sequence[Recording]) -> list[Recording]:
    """Note in each recording whether whatever saved these kept the images of results."""
    results = [result for recording in recordings for own in recording.results for result in own]
    shown = not results or any(IMAGE in result for result in results)
    return [replace(recording, shows_images=shown) for recording in recordings]


class _Finder:
    """Finds a row's item by its id, or else by its question, its image, its options' order and its answer.

    Benchmarks ask one question of many images, and HR-Bench asks each in four orders.
    """

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._by_id = {sample.id: sample for sample in samples}
        self._by_question: dict[str, list[Sample]] = defaultdict(list)
        self._by_word: dict[str, list[Sample]] = defaultdict(list)  # each under its rarest word
        self._by_image: dict[str, list[Sample]] = defaultdict(list)  # by its digest, and by its file's name
        words = {sample.id: _words(sample.question.text) for sample in samples}
        counts = Counter(word for own in words.values() for word in own)
        for sample in samples:
            self._by_question[normalised(sample.question.text)].append(sample)
            self._by_word[min(words[sample.id], key=counts.__getitem__, default="")].append(sample)
            for name in (sample.question.photo.digest, Path(sample.question.photo.path).name):
                self._by_image[name].append(sample)

    def item_of(self, logged: Logged, prompt: str, folder: Path) -> Sample:
        if logged.id is not None:
            if str(logged.id) not in self._by_id:
                raise InputError(f"the data has no item with the id {str(logged.id)!r}")
            return self._by_id[str(logged.id)]
        found = self._asking(logged, prompt)
        if showing := {sample.id for sample in self._showing(logged, folder)}:
            found = [sample for sample in found if sample.id in showing]
        if not found:
            raise InputError("no item of the data has its question and its image; give the item's `id`")
        if len(found) > 1:
            found = [s for s in found if _order(s, prompt) == s.question.letters] or found
        if len(found) > 1 and isinstance(logged.gold, str | int | float):
            found = [s for s in found if matches(untagged(str(logged.gold)), s.answer)] or found
        if len(found) > 1:
            raise InputError(
                f"its question does not single out one item of the data: it fits {found[0].id!r} and "
                f"{found[1].id!r}; give the item's `id`"
            )
        return found[0]

    def _asking(self, logged: Logged, prompt: str) -> list[Sample]:
        if logged.question is not None:
            return self._by_question[normalised(str(logged.question))]
        alike = (sample for word in sorted(_words(prompt)) for sample in self._by_word.get(word, ()))
        asked = [sample for sample in alike if _sentences(sample.question.text).search(prompt)]
        texts = {sample.question.text for sample in asked}  # one item's question may be a part of another's
        return [s for s in asked if not any(s.question.text in own for own in texts - {s.question.text})]

    def _showing(self, logged: Logged, folder: Path) -> list[Sample]:
        """The items with the row's image: by its content if that is at hand, and else by its file's name."""
        asking = takewhile(lambda said: said.role != "assistant", logged.messages)
        image = next(iter([*logged.images, *(own for said in asking for own in said.images)]), None)
        if image is None:
            return []
        try:
            source = image_source(image, folder)
        except InputError:  # a URL
            return self._by_image[str(image).rpartition("/")[2]]
        if not isinstance(source, Path):
            return self._by_image[digest_of(source)] if isinstance(source, bytes) else []
        with suppress(OSError, ValueError):
            if source.is_file() and (same := self._by_image[digest_of(source.read_bytes())]):
                return same
        return self._by_image[source.name]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _sentences(question: str) -> re.Pattern[str]:
    """It matches the question only as whole sentences, so not the start of a longer one."""
    text = r"\s+".join(map(re.escape, question.rstrip("?.").split()))
    return re.compile(rf"(?:^|[.:?!>{IMAGE}])\s*{text}(?:[?.]|\s*(?:$|{IMAGE}))", re.I | re.MULTILINE)


def image_source(image: Any, root: Path) -> Path | bytes | Image.Image:
    """An image as a message gives it. Relative paths start at `root`."""
    if isinstance(image, Mapping):  # as OpenAI and `datasets` wrap one
        image = image.get("url") or image.get("bytes") or image.get("path")
    if isinstance(image, bytes | Image.Image):
        return image
    if not isinstance(image, str | Path):
        raise InputError(f"an image is a path, a data URL or a Pillow image, not {type(image).__name__}")
    if re.match("https?://", name := str(image)):
        raise InputError(f"the image {shown(name)} is a URL; download it, and give the path")
    if not name.startswith("data:"):
        return root / Path(name.removeprefix("file://")).expanduser()
    try:
        return binascii.a2b_base64(name.partition(",")[2] + "==")
    except ValueError as error:
        raise InputError(f"the image's data URL is not whole base64: {brief(error)}") from None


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
        if (marks := prompt.count(IMAGE)) > 1 and marks != (count := len(sample.question.photos)):
            raise InputError(f"the question shows {marks} images, and item {sample.id!r} has {count}")
        return Recording(sample, self.system, prompt if whole else None, self.said, self.results)


def _with_markers(said: Said) -> Said:
    return said.model_copy(update={"content": _MARKER.sub(IMAGE, "".join(said.texts(IMAGE, IMAGE)))})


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
