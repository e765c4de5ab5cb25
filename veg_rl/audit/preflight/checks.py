"""The set-up checks that `check` and an audit run. None needs a right answer from the model."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_opening, answer_slot, as_answers, conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tools.zoom import overview
from veg_rl.audit.figures.readout import MIN_MASS
from veg_rl.backends.remote.backend import RemoteBackend
from veg_rl.backends.remote.served import overflows
from veg_rl.errors import BackendError, InputError
from veg_rl.images import Box, Size, View
from veg_rl.nouns import Question, Reading, Trajectory, Turn
from veg_rl.protocol import Backend, Conversation, Failure, Message, Preview, Score, Scores, forget

_THOUGHT = "maybe the left shelf"

_Result = Literal["pass", "fault", "unverified"]
_NAME = "The server takes every crop"
_SMALL = Size(64, 64)  # so that the context has room for many
_EVEN = 0.95


@dataclass(frozen=True)
class CheckResult:
    name: str
    result: _Result
    detail: str


class SetupChecks:
    """Runs the checks on one question, with a call that we make for the model."""

    def __init__(self, backend: Backend, dialect: Dialect, question: Question) -> None:
        self._backend, self._dialect, self._question = backend, dialect, question
        self._request = example(dialect, question)

    @cached_property
    def shown(self) -> Preview:
        return self._preview(self._request.conversation)

    def context(self) -> str:
        """The scored context, exactly if the backend can show it."""
        if self.shown.text is not None:
            scored = ", ".join(map(repr, self.shown.continuations or ()))
            return f"The scored context, which is followed by each of {scored}:\n{self.shown.text}"
        lines = ["The server does not show its prompt. These messages were sent:"]
        for message in self._request.conversation.messages:
            parts = (part.text if isinstance(part, Turn) else part for part in message.parts)
            said = (part if isinstance(part, str) else "[image {}x{}]".format(*part.size) for part in parts)
            lines.append(f"[{message.role}] {''.join(said)}")
        return "\n".join(lines)

    def of_the_context(self) -> Iterator[CheckResult]:
        """The checks that look only at what the model is sent."""
        yield CheckResult("The crop reaches the model", *self._crop_arrives())
        yield CheckResult("The answer prefix survives the template", *self._prefix_survives())
        if self._dialect.call.counts_shown_pixels:
            yield CheckResult("The image keeps its size", *self._size_kept())

    def of_the_scores(self, crops: Sequence[Box]) -> Iterator[CheckResult]:
        """The checks of the log-probabilities. `crops` must be of one size, and look nothing alike."""
        names = "Scores change with the crop's pixels", "The letters can be scored"
        if self._backend.describe().get("scores") == "none":
            why = "the server gives no log-probabilities, so an audit will skip the step level"
            yield from (CheckResult(name, "unverified", why) for name in names)
            return
        context = self._request.conversation
        contexts = [_with_last_view(context, replace(context.views[-1], box=box)) for box in crops]
        # Score one at a time, then the first again with empty caches to measure the backend's own noise.
        scores = [self._score(each) for each in contexts]
        forget(self._backend)
        again = self._score(contexts[0])
        yield CheckResult(names[0], *_scores_move(scores, again))
        yield CheckResult(names[1], *self._letters_scored(scores))

    def _crop_arrives(self) -> tuple[_Result, str]:
        context, role = self._request.conversation, self._dialect.observation.role
        without = self._tokens(_with_last_view(context, None))
        try:
            tokens = self.shown.tokens
        except BackendError as error:
            if without is None:
                raise
            return "fault", f"a request with a crop fails ({error}); the chat template may drop {role} images"
        if tokens is not None and without is not None and tokens > without:
            return "pass", f"it adds {tokens - without} tokens"
        # If the count ignores the question's image as well, it proves nothing about the crop.
        blind = self._tokens(_with_last_view(_with_last_view(context, None), None))
        if without is None or blind is None or blind >= without:
            return "unverified", "the server does not count the tokens of images"
        advice = "change it, or the observation.role"
        return "fault", f"the chat template drops images from {role} messages; {advice}"

    def _prefix_survives(self) -> tuple[_Result, str]:
        try:
            text, continuations = self.shown.text, self.shown.continuations or self._request.continuations
        except BackendError:
            return "unverified", "the request fails"
        if text is None:
            return "unverified", "the server does not show its prompt"
        context = conversation(self._dialect, self._question, _called(self._dialect, self._question))
        opening = answer_opening(self._dialect, context)
        for asked, scored in zip(self._request.continuations, continuations, strict=True):
            if not (text + scored).endswith(opening.lstrip() + asked):
                end = text[-40:]
                return "fault", f"the chat template ends the context with {end!r}, not at the answer slot"
        if _THOUGHT not in text:
            return "fault", "the chat template removes the model's earlier reasoning"
        return "pass", f"the context keeps the reasoning, and ends with {text[-16:]!r}"

    def _size_kept(self) -> tuple[_Result, str]:
        """The model counts pixels in the image as it gets it, so a hidden resize misplaces every crop."""
        real = overview(self._dialect, self._question.photo)
        sizes = Size(672, 672), Size(1344, 672), real.size
        areas = [size.area for size in sizes]
        if areas[2] <= areas[1]:
            return "unverified", "the image is too small to tell"
        blanks = (Conversation((Message("user", (replace(real, size=s, fill="blank"), "?")),)) for s in sizes)
        small, double, full = (self._tokens(answer_slot(self._dialect, blank)) for blank in blanks)
        if small is None or double is None or full is None or double <= small:
            return "unverified", "the token counts do not show it"
        expected = small + (double - small) * (areas[2] - areas[0]) / (areas[1] - areas[0])
        size = f"{real.size.width}x{real.size.height}"
        if full < 0.9 * expected:
            return "fault", (
                f"an image of {size} takes {full} tokens, not about {expected:.0f}, so it is shrunk again "
                "and the model's boxes would miss; raise the processor's max_pixels, or lower --max-pixels"
            )
        return "pass", f"{size} takes the tokens that its area should"

    def _letters_scored(self, scores: Sequence[Scores]) -> tuple[_Result, str]:
        readings = [Reading(each.logprobs, each.bounded) for each in scores if each.logprobs]
        if not readings:
            return "fault", "no letter is among the tokens that the server lists; check the answer prefix"
        most = max(reading.mass for reading in readings)
        mass = f"{most:.0%} of the probability is on them"
        if most < MIN_MASS:
            mass += ", which in an audit would be too little to trust"
        if len(readings) < len(scores) or any(reading.bounded for reading in readings):
            return "unverified", f"the server does not list every letter, so some scores are bounds; {mass}"
        if step := _rounding(readings):
            return "unverified", (
                f"their logits are rounded to steps of {step:g}, each of which can move a gap by "
                f'{step / 2:.2g}; give vLLM --hf-overrides \'{{"head_dtype": "float32"}}\'; {mass}'
            )
        return "pass", f"each has an exact score; {mass}"

    def _preview(self, context: Conversation) -> Preview:
        """The backend's preview of the prompt, or an empty one if it has no `preview` method."""
        preview = getattr(self._backend, "preview", None)
        return preview(replace(self._request, conversation=context)) if preview else Preview()

    def _tokens(self, context: Conversation) -> int | None:
        try:
            return self._preview(context).tokens
        except BackendError:
            return None

    def _score(self, context: Conversation) -> Scores:
        (reply,) = self._backend.score([replace(self._request, conversation=context)])
        if isinstance(reply, Failure):
            raise BackendError(reply.error)
        return reply


def refuse_faults(backend: Backend, dialect: Dialect, question: Question) -> None:
    with suppress(BackendError):  # only this item fails, and its record will hold the error
        refuse(list(SetupChecks(backend, dialect, question).of_the_context()))


def refuse(results: Sequence[CheckResult]) -> None:
    if faults := [each for each in results if each.result == "fault"]:
        raise InputError(f"the set-up fails a check: {faults[0].detail} (--skip-check goes on regardless)")


def example(dialect: Dialect, question: Question, *, called: bool = True) -> Score:
    """A scoring request like the probe's: after some reasoning and a crop, or else before any call."""
    context = conversation(dialect, question, _called(dialect, question) if called else Trajectory())
    return Score(answer_slot(dialect, context), as_answers(dialect, *question.letters or "AB"))


def _called(dialect: Dialect, question: Question) -> Trajectory:
    width, height = question.photo.size
    trajectory = calls_at(dialect, question, [Box(0, 0, max(1, width // 4), max(1, height // 4))])
    closing = "" if dialect.observation.role == "assistant" else dialect.reasoning.close
    text = f"{dialect.reasoning.open}{_THOUGHT}{closing}\n{trajectory.turns[0].text}"
    return replace(trajectory, turns=(Turn(text),))


def _with_last_view(context: Conversation, new: View | None) -> Conversation:
    """The context with its last image replaced, or removed if `new` is None."""
    old = context.views[-1]
    messages = [
        Message(message.role, tuple(filter(None, (new if part is old else part for part in message.parts))))
        for message in context.messages
    ]
    return replace(context, messages=tuple(messages))


def _scores_move(scores: Sequence[Scores], again: Scores) -> tuple[_Result, str]:
    def distance(other: Scores) -> float:
        return max(abs(a - b) for a, b in zip(scores[0].logprobs, other.logprobs, strict=True))

    if not all(each.logprobs for each in (*scores, again)):
        return "unverified", "the server lists no letter to compare"
    change, noise = max(map(distance, scores[1:])), distance(again)
    if change == 0:
        return "fault", "different crops get the very same scores, so every VEG would be 0"
    if change <= 3 * noise:
        return "unverified", f"they move by {change:.2g} nats, and by {noise:.2g} if a request is repeated"
    return "pass", f"by up to {change:.2g} nats; a repeated request moves by {noise:.2g}"


def _rounding(readings: Sequence[Reading]) -> float | None:
    """The step of a 16-bit head. The normaliser cancels between two letters, so their distance shows it."""
    distances = {own - reading.logprobs[0] for reading in readings for own in reading.logprobs} - {0}
    steps = (2.0**-power for power in range(2, 7) if len(distances) > 1)
    return next((s for s in steps if all(abs(d - s * round(d / s)) < 2e-5 for d in distances)), None)


def image_limit(server: RemoteBackend, dialect: Dialect, question: Question, calls: int) -> CheckResult:
    """Find the limit with trial requests: refusals vary in wording, and some servers silently drop images."""
    box = Box(0, 0, *(max(1, side // 4) for side in question.photo.size))

    @cache
    def tokens(crops: int) -> int | BackendError | None:
        trajectory = calls_at(
            dialect, question, [box] * crops, lambda _, c: (replace(c.views[0], size=_SMALL),)
        )
        slot = answer_slot(dialect, conversation(dialect, question, trajectory))
        try:
            return server.preview(replace(example(dialect, question), conversation=slot)).tokens
        except BackendError as error:
            return error

    def too_many(crops: int) -> bool:
        if isinstance(own := tokens(crops), BackendError):
            return True
        if crops < 3 or own is None:
            return False
        one, two = tokens(1), tokens(2)  # each further call adds as many tokens as the second did
        return isinstance(one, int) and isinstance(two, int) and own < one + _EVEN * (crops - 1) * (two - one)

    if not too_many(calls):
        return CheckResult(_NAME, "pass", f"a request with {calls} crops is served")
    first = bisect_left(range(calls), True, key=too_many)
    tokens.cache_clear()  # ask again, so that a transient error is not taken for the limit
    refusal = tokens(first)
    if first == 0 or not too_many(first) or (isinstance(refusal, BackendError) and overflows(refusal)):
        return CheckResult(_NAME, "unverified", f"a request with {first} crops has failed for another cause")
    how = f"fails ({refusal})" if isinstance(refusal, BackendError) else "loses some of its tokens"
    found = f"the server takes {first} images in a request, and {calls} calls need {calls + 1}"
    advice = "Raise its limit" + f", or give --max-calls {first - 1}" * (first > 1)
    return CheckResult(_NAME, "fault", f"{found}: a request with more {how}. {advice}")
