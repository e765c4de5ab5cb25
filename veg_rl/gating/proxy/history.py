"""From a chat request to the question that it asks and the calls that have been made for it."""

import base64
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from typing import Any, Self

from PIL import Image
from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json

from veg_rl.agent.calls import find_calls
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tasks import run
from veg_rl.agent.tools import locate
from veg_rl.agent.tools.tool import Attempt
from veg_rl.data.wording import take_apart
from veg_rl.gating.features import Kind
from veg_rl.gating.proxy.apis import MALFORMED, Api, Unjudged
from veg_rl.images import Photo, Size
from veg_rl.messages import Said
from veg_rl.nouns import Call, Question

# These fields ask for something that the gate's short text answer cannot provide.
_CONSTRAINTS = (
    *("logprobs", "prompt_logprobs", "return_token_ids", "echo", "audio", "min_tokens"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_QUESTION_END = 8192  # options are searched for in this many characters at the end of the question
_MOST_CALLS = 64
_MOST_IMAGES = 256
_HEADERS = (2**10, 2**18, None)  # characters of base64 in which an image's size is looked for, in turn
_BETWEEN_PHRASES = re.compile(r"\$\{?\w+\}?|\n")
_SHORTEST_PHRASE = 5  # characters
_GLUED = re.compile(r"(?<=\?)(?=\(?A[.)])")


class _Request(BaseModel):
    messages: list[Said] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = Field(default=None, strict=True)
    stream_options: dict[str, Any] | None = None
    stop: str | list[str] | None = None


@dataclass(frozen=True)
class History:
    body: dict[str, Any]
    options: tuple[str, ...]
    sizes: tuple[Size | None, ...]  # unknown if an image is a link, which is never fetched
    turns: tuple[tuple[str, ...], ...]  # each turn's calls, as text
    starts: tuple[int, ...]  # how many messages came before each turn, and before the one that is asked for
    video: bool  # its images are taken for frames once the model has chosen among them
    offers_the_tool: bool
    encoded: tuple[bytes, ...]  # each message as JSON, so that no reading has to write its images again
    digests: tuple[bytes, ...]  # of each message and all before it

    @classmethod
    def of(cls, raw: bytes, dialect: Dialect, api: Api, *, several_images: bool = False) -> Self:
        try:
            body = api.as_chat(from_json(raw))
            messages = _Request.model_validate(body).messages
        except MALFORMED:
            raise Unjudged("unreadable") from None
        if not all(message.role for message in messages):
            raise Unjudged("unreadable")
        if _constrained(body):
            raise Unjudged("constrained")
        if messages[-1].role == "assistant" or body.get("continue_final_message"):
            raise Unjudged("open_turn")
        said = {at: _attempts(dialect, m) for at, m in enumerate(messages) if m.role == "assistant"}
        # A turn with no call has answered an earlier question.
        first = max((at + 1 for at, attempts in said.items() if not attempts), default=0)
        starts = (*(at for at in said if at >= first), len(messages))
        asking = [message for message in messages[first : starts[0]] if message.role == "user"]
        images = [image for message in asking for image in message.images]
        if not 1 <= len(images) <= (_MOST_IMAGES if several_images else 1):
            raise Unjudged("several_images" if images else "no_image")
        turns = tuple(said[at] for at in starts[:-1])
        if sum(map(len, turns)) > _MOST_CALLS:
            raise Unjudged("too_long")
        parts = take_apart(_GLUED.sub("\n", "\n".join(["?", *map(_lines, asking)])[-_QUESTION_END:]))
        video = dialect.video is not None and any(
            dialect.video.tool in text for turn in turns for text in turn
        )
        prompts = [_lines(message) for message in messages if message.role in ("system", "user")]
        offered = bool(turns) or _offers(dialect, body, prompts)
        sizes = tuple(map(_size, images))
        encoded = tuple(map(to_json, body["messages"]))
        digests = tuple(accumulate((sha256(own).digest() for own in encoded), _joined))
        options = parts.options if parts else ()
        return cls(body, options, sizes, turns, starts, video, offered, encoded, digests)

    @property
    def kind(self) -> Kind:
        return "options" if self.options else "free_text"

    @property
    def conversation(self) -> bytes:
        """A digest that is the same at each of its turns, and in every replica."""
        return self.digests[self.starts[0] - 1]

    def question(self, typical_size: Sequence[int]) -> Question:
        first, *more = (Photo("", "", size or Size(*typical_size)) for size in self.sizes)
        return Question(first, "", self.options, tuple(more), self.video)

    def calls(self, dialect: Dialect, question: Question) -> list[Call]:
        calls: list[Call] = []
        for turn, attempts in enumerate(self.turns):
            for attempt in attempts:
                located = locate(Attempt(dialect, question, calls, attempt, turn, 0), run_code=False)
                calls.append(run(None, located))
        return calls


def _joined(one: bytes, other: bytes) -> bytes:
    return sha256(one + other).digest()


def _lines(message: Said) -> str:
    return "\n".join(filter(None, message.texts()))


def _offers(dialect: Dialect, body: dict[str, Any], prompts: Sequence[str]) -> bool:
    """By the tool's name or its opening tag, or by words that only the dialect's prompt with the tool has."""
    with_tool, without = (
        f"{own.system or ''}\n{own.user}" for own in (dialect.prompts.tool, dialect.prompts.direct)
    )
    phrases = (phrase.strip() for phrase in _BETWEEN_PHRASES.split(with_tool))
    own = [phrase for phrase in phrases if len(phrase) >= _SHORTEST_PHRASE and phrase not in without]
    signs = [dialect.call.open, *filter(None, [dialect.call.own_name]), *sorted(own, key=len)[-1:]]
    return any(sign in text for text in (str(body.get("tools") or ""), *prompts) for sign in signs)


def _constrained(body: dict[str, Any]) -> bool:
    return (
        any(body.get(name) for name in _CONSTRAINTS)
        or body.get("n") not in (None, 1)
        or body.get("response_format") not in (None, {"type": "text"})
        or body.get("tool_choice") not in (None, "auto", "none")
    )


def _attempts(dialect: Dialect, message: Said) -> tuple[str, ...]:
    """A turn's calls as text. `tool_calls` take priority, since a server may leave a copy in the text."""
    syntax = dialect.call
    if not message.tool_calls:
        # An agent that stops at the closing tag gets the text without it.
        attempts = find_calls(dialect, message.text)
        return tuple(each if syntax.close in each else each + syntax.close for each in attempts)
    named = syntax.function is not None and syntax.function.name is not None
    written = (call.body(dialect.markup) if named else call.arguments_text for call in message.tool_calls)
    return tuple(text + syntax.close for text in written)


def _size(url: Any) -> Size | None:
    if not (isinstance(url, str) and url.startswith("data:")):
        return None
    start = url.find(",", 0, 256) + 1
    for length in _HEADERS:
        # Pillow's decoders fail in many ways. It reads only the header here.
        with suppress(Exception):
            head = io.BytesIO(base64.b64decode(url[start : length and start + length]))
            return Size(*Image.open(head, formats=["PNG", "JPEG", "WEBP", "GIF", "BMP"]).size)
    return None
