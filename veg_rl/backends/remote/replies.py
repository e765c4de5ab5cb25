"""A chat completion as servers send it, and the text that the model wrote."""

import re
from typing import Any

from pydantic import BaseModel, Field

from veg_rl.markup import Markup
from veg_rl.messages import Said

_CUT = ("length", "max_tokens", "model_length", "repetition")
_ENDED = ("", "stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls", "function_call")
_BROKEN_OFF = re.compile(
    r"abort|error|cancel|filter|safety|recitation|block|prohibited|spii|malformed|refusal"
)


class Listed(BaseModel):
    token: str
    logprob: float | None = None
    bytes: list[int] | None = None


class Position(Listed):
    """A sampled token, with the top log-probabilities at its position."""

    top_logprobs: list[Listed] | None = None


class Logprobs(BaseModel):
    content: list[Position] | None = None


class Choice(BaseModel):
    message: Said = Said()
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    stop_reason: str | int | None = None  # vLLM's name for the string or token that ended the reply
    matched_stop: str | int | None = None  # SGLang's

    @property
    def finished(self) -> bool:
        return (self.finish_reason or "").lower() not in _CUT

    @property
    def broken_off(self) -> bool:
        """Whether the server aborted the reply, as a filter does, or left it empty for an unknown reason."""
        reason = (self.finish_reason or "").lower()
        unknown = reason not in (*_CUT, *_ENDED) and not self.written(Markup(), continued=False)
        return unknown or _BROKEN_OFF.search(reason) is not None

    @property
    def names_stop(self) -> bool:
        return not self.model_fields_set.isdisjoint({"stop_reason", "matched_stop"})

    @property
    def first(self) -> Position | None:
        return self.logprobs.content[0] if self.logprobs and self.logprobs.content else None

    def written(self, markup: Markup, *, continued: bool) -> str:
        """The model's full text, with the reasoning and tool calls that the server parsed out restored."""
        said, tags = self.message, markup.reasoning
        taken_out = [c.text(markup) for c in said.tool_calls if not c.is_written_in(said.text, markup)]
        text = "\n".join(filter(None, [said.text, *taken_out]))
        if reasoning := said.reasoning:
            return ("" if continued else tags.open) + reasoning + (tags.close + text if text else "")
        return text


class Details(BaseModel):
    cached_tokens: int | None = None


class Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None


class ChatReply(BaseModel):
    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None
    model: Any = None
    # Only vLLM sends these, and only on request.
    prompt_text: str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Any] | None = None

    @property
    def choice(self) -> Choice:
        return self.choices[0]

    @property
    def counts(self) -> dict[str, int | None]:
        usage = self.usage or Usage()
        details = usage.prompt_tokens_details or Details()
        return {"prompt_tokens": self.prompt_tokens, "cached_tokens": details.cached_tokens}

    @property
    def prompt_tokens(self) -> int | None:
        """Some servers that do not count say 0."""
        return (self.usage and self.usage.prompt_tokens) or None
