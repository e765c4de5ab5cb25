"""What may be asked of a model, a sandbox or a judge, and what comes back. Requests are hashable values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from veg_rl.images import Box, Grid, Photo, Size, View
from veg_rl.markup import Markup
from veg_rl.nouns import Sample, Trajectory, Turn

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | View | Turn, ...]


@dataclass(frozen=True)
class Conversation:
    """If the last message is the assistant's, it is still open: the model goes on from its end.

    An assistant message holds images too in a dialect whose observations return inside the turn.
    """

    messages: tuple[Message, ...]
    tools: str | None = None  # a JSON list of function schemas, for the chat template to describe
    markup: Markup = field(default_factory=Markup)

    def then(self, *messages: Message) -> "Conversation":
        return replace(self, messages=self.messages + messages)

    @property
    def views(self) -> tuple[View, ...]:
        return tuple(part for message in self.messages for part in message.parts if isinstance(part, View))


class Decoding(BaseModel):
    """All that shapes sampling. A checkpoint's own generation defaults are never applied."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(default=0.0, ge=0)  # 0 is greedy
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)  # 0 is off
    presence_penalty: float = 0.0


@dataclass(frozen=True)
class Generate:
    conversation: Conversation
    decoding: Decoding
    seed: int
    max_tokens: int
    max_length: int | None = None  # of prompt and reply together
    stop: str | None = None  # it finishes the turn, and stays in the text


class Forced(Generate):
    """A greedy answer for the probe in training. It is batched and timed apart from the rollouts."""


@dataclass(frozen=True)
class Completion:
    """The reply to `Generate`. If the prompt left no room, it is empty and not finished."""

    text: str
    finished: bool = True  # the model ended its turn, rather than a limit
    token_ids: tuple[int, ...] | None = None
    prompt_tokens: int | None = None  # without it, the rollout's token budget cannot be enforced
    withheld: bool = False  # it is empty because a server kept all that was generated to itself


@dataclass(frozen=True)
class Score:
    conversation: Conversation
    continuations: tuple[str, ...]


@dataclass(frozen=True)
class Scores:
    """The reply to `Score`: each continuation's log-probability, untouched by any decoding setting."""

    logprobs: tuple[float, ...]  # empty if a server listed none of them
    lengths: tuple[int, ...] = ()  # each one's number of tokens, if that is known
    bounded: tuple[int, ...] = ()  # those that a server did not list, whose values are upper bounds


@dataclass(frozen=True)
class Preview:
    """A scored context as the model gets it. What a backend cannot show is None."""

    text: str | None = None  # after the chat template, up to the first scored token
    tokens: int | None = None  # its length, with images expanded
    continuations: tuple[str, ...] | None = None  # what is scored after it; they take in a merged prefix


@dataclass(frozen=True)
class Execute:
    """Run the model's last program on the photo, in the state that its earlier ones left."""

    photo: Photo
    programs: tuple[str, ...]
    seed: int
    notebook: Size | None = None  # the programs are a notebook's cells, which get the photo at this size
    raised: tuple[int, ...] = ()  # earlier cells that ended in an exception, and still left their variables


@dataclass(frozen=True)
class Apply:
    """Run the user's function for a tool: on a crop, or else with a call's arguments."""

    tool: str
    crop: View | None = None
    arguments: str | None = None  # a JSON object


@dataclass(frozen=True)
class Output:
    """The reply to `Execute` or `Apply`. Its `error` goes back to the model, and is not a `Failure`."""

    images: tuple[tuple[Photo, Box | None], ...] = ()  # each with the region that it was cut from, if known
    printed: str = ""
    error: str | None = None


@dataclass(frozen=True)
class FindLookAlike:
    """Which region of the photo looks most like `box`, has its size, and overlaps neither it nor `avoid`?"""

    photo: Photo
    box: Box
    avoid: tuple[Box, ...] = ()
    grid: Grid | None = None  # the region is whole cells


@dataclass(frozen=True)
class Region:
    box: Box | None  # None if there is no room


@dataclass(frozen=True)
class Judge:
    """Does a free-text answer mean the same as the gold one?"""

    question: str
    gold: str
    answer: str


@dataclass(frozen=True)
class Grade(Judge):
    """A judgement by a user's function, which is shown the whole rollout. It overrules matching."""

    sample: Sample
    trajectory: Trajectory


class Grading(Protocol):
    @property
    def name(self) -> str | None: ...

    @property
    def digest(self) -> str:
        """Of the function's code."""

    def __call__(self, requests: Sequence[Grade]) -> Sequence["Reply"]: ...


@dataclass(frozen=True)
class Verdict:
    correct: bool


@dataclass(frozen=True)
class Failure:
    """The reply to a request that could not be served. The rest of its batch is unaffected."""

    error: str


Request = Generate | Score | Execute | Apply | FindLookAlike | Judge
Reply = Completion | Scores | Output | Region | Verdict | Failure


class Backend(Protocol):
    """Replies come in the order of the requests, and do not depend on what else is in the batch."""

    def generate(self, requests: Sequence[Generate]) -> Sequence[Completion | Failure]: ...

    def score(self, requests: Sequence[Score]) -> Sequence[Scores | Failure]: ...

    def describe(self) -> Mapping[str, Any]:
        """JSON that tells this model from any other, with a `name`. A run resumes only if it is unchanged.

        `scores` is `exact` (the default), `top_logprobs` (letters only), or `none`. `continues` is False if
        it cannot go on from an open turn.
        """
        ...


def is_exact(described: Mapping[str, Any]) -> bool:
    """Whether the backend can score any continuation, not just those that it would list."""
    return bool(described.get("scores", "exact") == "exact")


def forget(backend: Backend) -> None:
    """Before work that must not gain from what came before. A backend need not offer it."""
    if hasattr(backend, "forget"):
        backend.forget()
