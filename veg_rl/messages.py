"""The one reader of OpenAI-style messages: a server's replies, a client's requests, logs and data files."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import json5
from pydantic import BaseModel, ConfigDict, model_validator

from veg_rl.markup import Markup, Reasoning, read_xml_call, write_xml_call

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
    "tool_response": "tool",
}
_SOURCES = ("image", "image_url", "url", "path")  # where OpenAI, Qwen and transformers put a part's image

Part = str | dict[str, Any]


class Function(BaseModel):
    name: str
    arguments: Any = None


class ToolCall(BaseModel):
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _wrapped(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, Mapping) and not given.get("function") else given

    @property
    def arguments_text(self) -> str:
        """The arguments as they were received, so that malformed ones stay malformed."""
        arguments = self.function.arguments
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    def body(self, markup: Markup) -> str:
        """What the model wrote between the call's tags."""
        name = self.function.name
        if not markup.xml:
            return f'{{"name": {json.dumps(name)}, "arguments": {self.arguments_text}}}'
        try:
            return write_xml_call(name, json.loads(self.arguments_text))
        except (ValueError, AttributeError, RecursionError):  # not a JSON object, so it stays malformed
            return f"<function={name}>\n{self.arguments_text}\n</function>"

    def text(self, markup: Markup) -> str:
        return f"{markup.call_open}\n{self.body(markup)}\n{markup.call_close}"

    def is_written_in(self, content: str, markup: Markup) -> bool:
        """Whether the text also holds this call. Some servers parse a call and leave it in the text too."""
        begin, end = re.escape(markup.call_open), re.escape(markup.call_close)
        calls = re.compile(rf"{begin}((?:(?!{begin}).){{1,4096}}?)(?:{end}|\Z)", re.DOTALL)
        written = calls.findall(markup.reasoning.split(content)[1])
        return _canonical(self.body(markup)) in map(_canonical, written)


def _canonical(call: str) -> Any:
    try:
        parsed = read_xml_call(call) or json5.loads(call)
        arguments = parsed.get("arguments")
        return parsed.get("name"), json5.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, AttributeError, RecursionError):
        return "".join(call.split())


class Said(BaseModel):
    """One message, or one item of the Responses API. ShareGPT's and ms-swift's forms are read too."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    role: str = ""  # system, user, assistant or tool, if it is one of their usual names
    content: str | list[Part] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []

    @model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        match given:
            case {"type": "function_call"}:
                return {"role": "assistant", "tool_calls": [given]}
            case {"type": "function_call_output"}:
                return {"role": "tool", "content": given.get("output")}
            case {"type": "reasoning"}:
                return {"role": "assistant", "reasoning": _text(given.get("content") or given.get("summary"))}
        role = str(given.get("role") or given.get("from") or "").strip().lower()
        content = given.get("value") if given.get("content") is None else given["content"]
        calls = given.get("tool_calls") or list(filter(None, [given.get("function_call")]))
        if role in ("function_call", "tool_call"):
            role, (content, calls) = "assistant", _with_calls(content)
        return {
            "role": _ROLES.get(role, role),
            "content": content,
            "reasoning": _text(given.get("reasoning_content") or given.get("reasoning")),
            "tool_calls": calls,
        }

    @property
    def parts(self) -> list[Part]:
        return [self.content] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        return "".join(self.texts())

    def texts(self, image: str = "", video: str = "") -> list[str]:
        """The text of each part, with these markers for an image and a video."""
        markers = {"image": image, "video": video}
        return [
            part if isinstance(part, str) else markers.get(_kind(part), str(part.get("text") or ""))
            for part in self.parts
        ]

    @property
    def images(self) -> list[Any]:
        """Each one's path, URL or content. None for a part that only marks an image's place."""
        found = (next(filter(None, map(part.get, _SOURCES)), None) for part in self._of_kind("image"))
        return [own.get("url") or own if isinstance(own, Mapping) else own for own in found]

    @property
    def videos(self) -> list[Any]:
        """Each one's path, or its list of frames."""
        return [part.get("video") for part in self._of_kind("video")]

    @property
    def has_unknown_parts(self) -> bool:
        return any("text" not in part for part in self._of_kind("other"))

    def _of_kind(self, kind: str) -> list[dict[str, Any]]:
        return [part for part in self.parts if isinstance(part, dict) and _kind(part) == kind]


def _text(content: Any) -> Any:
    return Said(content=content).text if isinstance(content, list) else content


def _with_calls(content: Any) -> tuple[Any, list[Any]]:
    """A message whose role is a call has one or a list of them as JSON, after any reasoning.

    One that has them in a model's own tags is left as it is.
    """
    thought, close, rest = str(content).rpartition(Reasoning().close)
    with suppress(ValueError, RecursionError):
        calls = content if isinstance(content, Mapping) else json.loads(rest)
        return thought + close, list(map(ToolCall.model_validate, calls if type(calls) is list else [calls]))
    return content, []


def _kind(part: Mapping[str, Any]) -> str:
    named = str(part.get("type"))
    if "video" in named or part.get("video") is not None:
        return "video"
    return "image" if "image" in named or part.get("image") or part.get("image_url") else "other"
