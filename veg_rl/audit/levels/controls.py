"""The controls: arms that each take away one thing which the tool arm has."""

from collections.abc import Iterator
from string import Template

from veg_rl.agent.calls import first_call_offset
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.rollout import MustAnswer, always, rollout
from veg_rl.agent.tasks import Task
from veg_rl.nouns import Ending, Question, Trajectory, Turn

PLACEHOLDER = "[The result is not shown.]"


def without_image(dialect: Dialect) -> Dialect:
    """Its direct prompt has the question alone."""
    direct = dialect.prompts.direct
    blind = direct.model_copy(update={"user": _filled(direct.user, iter(())).lstrip()})
    return dialect.model_copy(update={"prompts": dialect.prompts.model_copy(update={"direct": blind})})


def with_placeholders(dialect: Dialect) -> Dialect:
    """Its observations keep their wording, with a short text in place of what the tool returned."""

    def hidden(form: str) -> str:
        return _filled(form, iter([PLACEHOLDER]))

    forms, video = dialect.observation, dialect.video
    own = {"crop": hidden(forms.crop), "printed": hidden(forms.printed), "named": hidden(forms.text)}
    if video and video.observation:
        video = video.model_copy(update={"observation": hidden(video.observation)})
    return dialect.model_copy(update={"observation": forms.model_copy(update=own), "video": video})


def _filled(form: str, texts: Iterator[str]) -> str:
    """With `texts` in the places of the images and results, and nothing in any further ones."""
    return Template.pattern.sub(
        lambda found: next(texts, "") if {found["named"], found["braced"]} & {"image", "text"} else found[0],
        form,
    )


def without_running(
    dialect: Dialect, question: Question, seed: int, must_answer: MustAnswer
) -> Task[Trajectory]:
    """The tool arm's first turn, made to answer where it would call.

    It keeps its reasoning, as the direct arm does, so the two differ only in whether the tool is offered.
    """
    no_calls = dialect.model_copy(update={"limits": dialect.limits.model_copy(update={"max_calls": 0})})
    first = yield from rollout(no_calls, question, seed, must_answer=must_answer)
    if first.ending is not Ending.CALL_LIMIT:
        return first
    text = first.turns[0].text
    before = text[: first_call_offset(dialect, text)]
    start = Trajectory((Turn(before),) if before.strip() else ())
    return (yield from rollout(dialect, question, seed, start=start, must_answer=always))
