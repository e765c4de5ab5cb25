"""Conversations in memory, as recordings. Each holds its own item, which is read from its prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import conversation
from veg_rl.audit.levels.replay import IMAGE, Recording
from veg_rl.audit.store.logs import Logged
from veg_rl.audit.store.recordings import Transcript, image_source, noting_images
from veg_rl.data.choices import Doubts, read_question
from veg_rl.data.rows import Row, shown
from veg_rl.data.tally import Tally
from veg_rl.data.wording import take_apart
from veg_rl.errors import InputError
from veg_rl.images import Photo, Size, View, photo_of
from veg_rl.messages import Said
from veg_rl.nouns import Question, Sample, Trajectory
from veg_rl.seeds import seed_for

_QUESTION = "\ue004"  # a private-use character, which marks the question's place in the dialect's prompt
_THUMBNAIL = Size(32, 32)


def place(index: int) -> Row:
    """An empty row, whose `where` names that conversation in messages."""
    return Row(Path("measure"), f"conversation {index}", {}, {})


class Conversations:
    """Reads one batch. Images from memory go to `folder`, and relative paths start at `root`."""

    def __init__(self, dialect: Dialect, folder: Path, root: str | Path | None) -> None:
        self._dialect, self._folder, self._root = dialect, folder, Path(root or "").expanduser()
        # Siblings repeat an image. Each is kept with its photo, so that no other object can get its `id`.
        self._photos: dict[str | int, tuple[Photo, Any]] = {}
        self._doubts = Doubts()

    def read(self, given: Sequence[Any]) -> list[Recording]:
        recordings = []
        for index, each in enumerate(given):
            row = place(index)
            try:
                recordings.append(self._recording(each, row))
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
        if self._doubts.settle():
            raise InputError("an answer is both a letter and another option's text; write the letter as (A)")
        return noting_images(recordings)

    def _recording(self, given: Any, row: Row) -> Recording:
        if not isinstance(given, Mapping):
            raise InputError(f"expected a dict with `messages` and `answer`, not {shown(given)}")
        own = {key: _plain(value) for key, value in given.items()}
        logged = Logged.of(own)
        transcript = Transcript.of(logged.messages)
        images, video = _attached(logged.messages)
        if own.get("image") is not None:
            images = list(logged.images)
        elif logged.images:  # the results' images follow
            images = list(logged.images[: transcript.prompt.count(IMAGE) or 1])
        if not images or any(image is None for image in images):
            raise InputError("the first user message holds no image's path or content; give it as `image`")
        first, *more = map(self._photo, images)

        prompt = transcript.prompt.replace(IMAGE, "").strip()
        # The options are held against the prompt's later, when they may still change their order.
        parts = take_apart(prompt) if own.get("options") else None
        text = logged.question or (parts.question if parts else prompt)
        row = replace(row, cells={"question": text, "options": own.get("options"), "answer": logged.gold})
        text, options, answer, others, votes = read_question(row, Tally())
        question = Question(first, text, options, tuple(more), video and bool(more))
        name = _name(question) if logged.id is None else str(logged.id)
        sample = Sample(name, question, answer, other_answers=others, votes=votes)
        self._doubts.see(row, sample, 0)
        if logged.question:
            return transcript.about(sample)
        recording = transcript.about(sample, asks=True)
        question = _unwrapped(recording.sample.question, prompt, self._dialect)
        return replace(recording, sample=replace(recording.sample, question=question))

    def _photo(self, image: Any) -> Photo:
        key = image if isinstance(image, str) else id(image)
        if key not in self._photos:
            self._photos[key] = photo_of(image_source(image, self._root), self._folder), image
        return self._photos[key][0]


def _plain(value: Any) -> Any:
    """A data frame or a trainer hands over arrays where JSON has lists."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _attached(messages: Sequence[Said]) -> tuple[list[Any], bool]:
    """The images before the assistant's first message, and whether they are a video's frames."""
    asking = list(takewhile(lambda said: said.role != "assistant", messages))
    videos = [_plain(video) for said in asking for video in said.videos]
    frames = [frame for video in videos for frame in (video if isinstance(video, list) else [None])]
    return [image for said in asking for image in said.images] + frames, bool(videos)


def _name(question: Question) -> str:
    """An id from the content. It is made of pixels, so it is the same for a file and for its Pillow image."""
    pixels = (View(photo, photo.box, _THUMBNAIL).render().tobytes().hex() for photo in question.photos)
    return f"{seed_for(*pixels, question.text, *question.options):016x}"


def _unwrapped(question: Question, prompt: str, dialect: Dialect) -> Question:
    """The question without the words that the dialect puts around it, or they would be said twice."""
    context = conversation(dialect, replace(question, text=_QUESTION), Trajectory())
    written = "".join(part for part in context.messages[-1].parts if isinstance(part, str))
    before, _, after = written.partition(_QUESTION)
    opening, closing = (r"\s*".join(map(re.escape, side.split())) for side in (before, after))
    found = re.fullmatch(f"{opening}(.+){closing}", prompt, re.DOTALL)
    text = found[1] if found else question.text.removeprefix(before.strip())
    return replace(question, text=text.strip() or question.text)
