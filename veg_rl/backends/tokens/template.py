"""A model's chat template, used only for the text between the assistant's turns."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from veg_rl.errors import InputError, brief
from veg_rl.protocol import Conversation, Message

# Private-use characters. Two stand in for the assistant's turns while the template runs. The third
# brackets text that looks like a control token, such as `<image>` in a question, so that it stays text.
_LAST_TURN, _NEXT_TURN, _QUOTE = "\ue000", "\ue001", "\ue002"

_Outline = tuple[tuple[str, tuple[str | None, ...]], ...]  # roles and texts, with None for each image


class ChatTemplate:
    def __init__(self, processor: Any, control_tokens: Iterable[str]) -> None:
        self._processor = processor
        self._name = f"the chat template of {processor.tokenizer.name_or_path or 'the model'}"
        controls = sorted([*control_tokens, _LAST_TURN, _NEXT_TURN, _QUOTE], key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)))
        self._render = lru_cache(4096)(self._run_template)

    def quote(self, text: str) -> str:
        return self._control.sub(lambda match: _QUOTE + match[0].encode().hex() + _QUOTE, text)

    def between(self, context: Conversation, *, first: bool, written: bool) -> list[str]:
        """The template's text from the previous assistant turn, or the start, up to the next turn's content.

        The text is split at its images. If the next turn is `written` by us, it opens as the template shows
        past turns. Otherwise it opens with the generation prompt.
        """
        outline = tuple(
            (message.role, tuple(self.quote(p) if isinstance(p, str) else None for p in message.parts))
            for message in context.messages
        )
        texts = self._render(outline, context.tools, first, written).split(str(self._processor.image_token))
        if len(texts) != len(context.views) + 1:
            raise InputError(
                f"{self._name} drops images from {outline[-1][0]} messages, so the model would not see "
                "them; use a dialect with another observation.role"
            )
        return texts

    def around_image(self) -> list[str]:
        """The text before and after an image's placeholder.

        It is taken from a user's message, since many templates drop the images of an assistant's.
        """
        text = self._render((("user", (_LAST_TURN, None, _NEXT_TURN)),), None, True, False)
        if len(sides := text.split(str(self._processor.image_token))) != 2:
            raise InputError(f"{self._name} moves images, so none can be shown inside the assistant's turn")
        return sides

    def after_turn(self, *, written: bool) -> str:
        """The text from one assistant turn to the next. It starts with the end-of-turn token, if any."""
        return self.between(Conversation((Message("user", ("?",)),)), first=False, written=written)[0]

    @cached_property
    def around_reasoning(self) -> tuple[str, str] | None:
        """What the template writes before a turn's `reasoning_content` and after it, if it writes it."""
        said = {
            "role": "assistant",
            "content": [{"type": "text", "text": _NEXT_TURN}],
            "reasoning_content": _LAST_TURN,
        }
        with suppress(TemplateError):
            text = self._processor.apply_chat_template(
                [{"role": "user", "content": [{"type": "text", "text": "?"}]}, said]
            )
            before, found, after = text.partition(_NEXT_TURN)[0].partition(_LAST_TURN)
            return (before, after) if found else None
        return None

    def _run_template(self, outline: _Outline, tools: str | None, first: bool, written: bool) -> str:
        before: _Outline = () if first else (("user", ("?",)), ("assistant", (_LAST_TURN,)))
        after: _Outline = (("assistant", (_NEXT_TURN,)),) if written else ()
        messages = []
        for role, parts in (*before, *outline, *after):
            content = [{"type": "image"} if p is None else {"type": "text", "text": p} for p in parts]
            messages.append({"role": role, "content": content})
        schemas = json.loads(tools) if tools else None
        try:
            text: str = self._processor.apply_chat_template(
                messages, tools=schemas, add_generation_prompt=not written
            )
        except TemplateError as error:
            raise InputError(f"{self._name} refuses the dialect's messages: {brief(error)}") from None
        if schemas and schemas[0].get("function", {}).get("name", "") not in text:
            raise InputError(
                f"{self._name} does not describe tools; use a dialect whose prompt does, such as plain"
            )
        return text.rpartition(_LAST_TURN)[2].partition(_NEXT_TURN)[0]


def unquote(text: str) -> Iterator[tuple[str, bool]]:
    """Each span of the text, and whether it was quoted."""
    for index, span in enumerate(text.split(_QUOTE)):
        yield (bytes.fromhex(span).decode(), True) if index % 2 else (span, False)
