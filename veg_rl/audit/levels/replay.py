"""The step level of a recorded rollout. It is replayed through the rollout loop, which redoes the crops."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

from veg_rl.agent.answers import states_answer
from veg_rl.agent.calls import find_calls, first_call_offset, read_name
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.rollout import reciting, rollout
from veg_rl.agent.tasks import Task, answering
from veg_rl.audit.levels.arms import Arm, Record, gather_evidence
from veg_rl.errors import BackendError, ItemFailed
from veg_rl.markup import Markup
from veg_rl.messages import Said
from veg_rl.nouns import Call, Sample, Trajectory
from veg_rl.protocol import Apply, Output, Request
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import AuditSettings

_Turns = list[tuple[str, str | None]]
_REFUSAL = re.compile(r"error|traceback|invalid|fail|unable|cannot", re.IGNORECASE)
IMAGE = "\ue003"  # a private-use character stands for each image, whose pixels are not read
_WRAPPED = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)
# How agent frameworks answer a call of a tool that they lack. A search may well quote the word "error".
_REFUSED = re.compile(
    r"\W*((execution |tool )?error\b|traceback \(|(invalid|unknown) (tool|function)|tool \S+ does not exist)",
    re.I,
)


@dataclass(frozen=True)
class Recording:
    sample: Sample  # with its options in the order that the model saw
    system: str | None
    question: str | None  # the first user message, unless it lacks the item's question or options
    said: tuple[tuple[Said, ...], ...]  # the assistant's messages in each turn
    results: tuple[tuple[str, ...], ...]  # the messages that followed each turn; the last turn may have none
    shows_images: bool = True  # False if no result in the file has an image, so image counts prove nothing
    step: int | None = None  # of the training whose log it is from

    def turns(self, markup: Markup) -> tuple[tuple[str, str | None], ...]:
        """The text that the model wrote in each turn, and any result."""

        def written(said: Said) -> str:
            text, tags = said.text, markup.reasoning
            text = f"{tags.open}{said.reasoning}{tags.close}{text}" if said.reasoning else text
            calls = [c.text(markup) for c in said.tool_calls if not c.is_written_in(said.text, markup)]
            return "\n".join(filter(None, [text, *calls]))

        def joined(messages: Sequence[Said]) -> str:
            """Some logs give a turn's reasoning, its text and each call a message of its own."""
            text = ""
            for before, said in pairwise([Said(), *messages]):
                runs_on = text.endswith("\n") or (not (before.text or before.tool_calls) and said.text)
                text += "\n" * bool(text and not runs_on) + written(said)
            return text

        return tuple(zip_longest(map(joined, self.said), map("\n".join, self.results)))


def replay_item(
    dialect: Dialect, recording: Recording, settings: AuditSettings, *, exact: bool
) -> Task[Record]:
    sample, trajectory = recording.sample, None
    seed = seed_for(settings.seed, sample.id, "tool")
    try:
        dialect, trajectory = yield from replayed(dialect, recording, seed)
        evidence = yield from gather_evidence(dialect, sample, trajectory, settings, exact=exact)
    except BackendError as error:
        calls = sum(len(find_calls(dialect, text)[:1]) for text, _ in recording.turns(dialect.markup))
        return Record(sample, error=str(error), calls_made=len(trajectory.calls) if trajectory else calls)
    return Record(sample, {"tool": Arm(trajectory, evidence=evidence)}, training_step=recording.step)


def replayed(dialect: Dialect, recording: Recording, seed: int) -> Task[tuple[Dialect, Trajectory]]:
    """The dialect with the recording's own prompt, and the rollout that its turns make."""
    turns, dialect = recorded_turns(dialect, recording), prompted_as_recorded(dialect, recording)
    loop = rollout(dialect, recording.sample.question, seed)
    trajectory = yield from answering(reciting(loop, (text for text, _ in turns)), _no_search)
    if dialect.observation.role != "assistant":
        trajectory = with_recorded_results(dialect, trajectory, recording.results)
    if problem := _disagreement(trajectory, turns, recording.shows_images):
        raise ItemFailed(f"the recording does not fit the dialect {dialect.name}: {problem}")
    return dialect, trajectory


def _no_search(request: Request) -> Output | None:
    """A tool that takes no region is not run again: it may find something else today."""
    return Output() if isinstance(request, Apply) and request.crop is None else None


def recorded_turns(dialect: Dialect, recording: Recording) -> _Turns:
    """Each turn as the loop is to recite it, with any result."""
    turns = list(recording.turns(dialect.markup))
    if dialect.observation.role == "assistant":
        before, _, after = map(re.escape, dialect.observation.crop.partition("$image"))
        pieces = re.split(f"{before}(.*?){after}", "".join(a + (b or "") for a, b in turns), flags=re.DOTALL)
        turns = list(zip(pieces[::2], [*pieces[1::2], None], strict=True))
    syntax, (last, _) = dialect.call, turns[-1]
    # The script that recorded it took the answer of a last turn that also calls, and ran none of its calls.
    start = first_call_offset(dialect, last)
    if start is not None and states_answer(dialect, last, recording.sample.question):
        calls = rf"{re.escape(syntax.open)}.*?{re.escape(syntax.close)}"
        turns[-1] = last[:start] + re.sub(calls, "", last[start:], flags=re.DOTALL), None
    # A script that stops at the closing tag saves the call without it.
    for index, (text, result) in enumerate(turns):
        if IMAGE in (result or "") and text.rfind(syntax.open) > text.rfind(syntax.close):
            turns[index] = text + syntax.close, result
    return turns


def prompted_as_recorded(dialect: Dialect, recording: Recording) -> Dialect:
    """The dialect with the recording's prompt, and a call limit of the number of calls that got a result."""
    prompt, turns = dialect.prompts.tool, recorded_turns(dialect, recording)
    if recording.system is not None:
        function = dialect.call.function
        described = function and function.name and function.name in recording.system
        system = recording.system.replace("$", "$$")
        prompt = prompt.model_copy(update={"system": system, "tools": () if described else prompt.tools})
    if recording.question is not None:
        user = recording.question if IMAGE in recording.question else IMAGE + recording.question
        prompt = prompt.model_copy(update={"user": user.replace("$", "$$").replace(IMAGE, "${image}")})
    answered = sum(len(find_calls(dialect, text)) for text, result in turns if result is not None)
    prompts = dialect.prompts.model_copy(update={"tool": prompt})
    limits = dialect.limits.model_copy(update={"max_calls": answered})
    changes: dict[str, object] = {"prompts": prompts, "limits": limits}
    if not prompt.tools and (recording.system if prompt.system else recording.question) is not None:
        # The recorded prompt says all that the model was told of its tools.
        unsaid = {"description": None}
        changes["tools"] = tuple(tool.model_copy(update=unsaid) for tool in dialect.tools)
        changes["video"] = dialect.video and dialect.video.model_copy(update=unsaid)
    return dialect.model_copy(update=changes)


def _disagreement(trajectory: Trajectory, turns: _Turns, shows_images: bool) -> str | None:
    """How the replay differs from the recording. Scoring a crop the model never saw would mislead."""
    if len(trajectory.turns) < len(turns):
        return f"turn {len(trajectory.turns)} ends the rollout, but the recording goes on"
    for index, (_, result) in enumerate(turns):
        calls = [call for call in trajectory.calls if call.turn == index]
        images = sum(len(call.shown) for call in calls)
        if result is not None and result.count(IMAGE) != images and (shows_images or _REFUSAL.search(result)):
            why = next((f" ({call.error})" for call in calls if call.error), "")
            return f"turn {index + 1} got {result.count(IMAGE)} images there, and gets {images} here{why}"
    return None


def with_recorded_results(
    dialect: Dialect, trajectory: Trajectory, results: Sequence[Sequence[str]]
) -> Trajectory:
    """`results` holds the messages that followed each turn."""
    calls, known = list(trajectory.calls), [tool.name for tool in dialect.tools]
    for index, (turn, messages) in enumerate(zip(trajectory.turns, results, strict=False)):
        places = [place for place, call in enumerate(calls) if call.turn == index]
        named = [read_name(dialect.call, attempt, known) for attempt in find_calls(dialect, turn.text)]
        texts = [text for message in messages for text in _WRAPPED.findall(message) or [message]]
        texts = ["\n".join(texts)] if len(places) == 1 and texts else texts
        for order, (place, found) in enumerate(zip(places, named, strict=False)):
            if found is None or found[0] == dialect.own_tool or calls[place].shown or not texts:
                continue
            if len(texts) != len(places):
                raise ItemFailed(
                    f"cannot pair the {len(places)} calls of turn {index + 1} with {len(texts)} results"
                )
            calls[place] = _as_recorded(calls[place], *found, texts[order])
    return replace(trajectory, calls=tuple(calls))


def _as_recorded(call: Call, name: str, arguments: object, text: str) -> Call:
    ours, theirs = ("".join((each or "").split()) for each in (call.printed, text))
    # Only a function that repeats the recorded text can give counterfactuals that are comparable with it.
    repeated = call.views and call.error is None and (ours in theirs if ours else not theirs)
    if repeated or IMAGE in text or (call.malformed and _REFUSED.match(text)):
        return call
    if _REFUSED.match(text):
        return replace(call, printed=None, error=text, tool_failed=True)
    return Call(call.turn, printed=text, tool=name, photos=(), arguments=json.dumps(arguments))
