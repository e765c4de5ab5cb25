"""The audit of one item: a rollout for each arm, and the probe."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import as_answers
from veg_rl.agent.rollout import always, calls_at, observed, rollout
from veg_rl.agent.tasks import Task, ask, together
from veg_rl.audit.levels.controls import with_placeholders, without_image, without_running
from veg_rl.audit.levels.counterfactuals import corrupting, look_alike
from veg_rl.audit.levels.probe import Evidence, Probe, guess
from veg_rl.audit.levels.search import Search
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.errors import BackendError
from veg_rl.nouns import Ending, Sample, Trajectory, Turn
from veg_rl.protocol import Failure, Grade, Judge, Verdict
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import AuditSettings, Corruption, Thresholds


@dataclass(frozen=True)
class Arm:
    trajectory: Trajectory
    forced: Trajectory | None = None  # if it hit the call limit: the same rollout, made to answer there
    evidence: Evidence | None = None  # if it was probed
    # By a user's function, if training has one: of the trajectory, and then of the forced one.
    grades: tuple[bool, ...] = ()


@dataclass(frozen=True)
class Record:
    """One line of records.jsonl. An item that failed has an error, and is in no figure."""

    sample: Sample
    arms: dict[str, Arm] = field(default_factory=dict)  # `tool`, `direct`, each corruption and each control
    error: str | None = None  # if only the judge failed, the arms are kept
    verdicts: dict[str, bool] = field(default_factory=dict)  # a judge's, on answers that no rule accepts
    # For a failed item: the arms whose rollouts failed, and the calls that the tool arm had made.
    failed_arms: tuple[str, ...] = ()
    calls_made: int | None = None
    own_calls: bool = True  # False with gold crops; comes from the run's settings, and is not stored
    search: Search | None = None  # in a survey, which has no arms
    training_step: int | None = None  # of a rollout from a trainer's log
    seed: int | None = None  # among the records of several seeds; not stored

    @property
    def name(self) -> str:
        return self.sample.id + ("" if self.seed is None else f", seed {self.seed}")

    @property
    def image(self) -> str:
        return self.sample.question.photo.digest

    @property
    def cluster(self) -> str:
        return self.sample.unit

    @property
    def accepted(self) -> list[str]:
        return [answer for answer, correct in self.verdicts.items() if correct]

    @property
    def tool_gain(self) -> int | None:
        return self.correct("tool") - self.correct("direct") if "direct" in self.arms else None

    def correct(self, arm: str, *, forced: bool = False) -> int:
        result = self.arms[arm]
        if result.grades:
            return int(result.grades[-1 if forced else 0])
        final = result.forced if forced and result.forced else result.trajectory
        return int(self.sample.solved_by(final, self.accepted))

    def score(self, arm: str) -> float:
        """By the item's metric. Without one, an answer is right or wrong."""
        score = self.sample.score(self.arms[arm].trajectory)
        return self.correct(arm) if score is None else score

    def diagnosis(self, thresholds: Thresholds, logit_scale: float = 1) -> Diagnosis:
        tool = self.arms["tool"]
        assert tool.evidence is not None, "the step level was not run"
        evidence = tool.evidence if logit_scale == 1 else tool.evidence.scaled(logit_scale)
        grade = tool.grades[0] if tool.grades else None
        return Diagnosis(
            self.sample, tool.trajectory, evidence, thresholds, self.accepted, self.own_calls, grade
        )


def gather_evidence(
    dialect: Dialect,
    sample: Sample,
    trajectory: Trajectory,
    settings: AuditSettings,
    *,
    exact: bool,
    guesses: bool = True,
) -> Task[Evidence]:
    """Without `exact` scores only letters can be read, so a free-text item's readings are missing."""
    seed = seed_for(settings.seed, sample.id, "counterfactual")
    text = sample.answer if sample.free_text and exact else None
    probe = Probe(dialect, sample.question, trajectory, text)
    evidence = yield from probe.everything(settings.counterfactuals, seed)
    if settings.look_alike:
        calls = trajectory.calls[: trajectory.seen]
        swaps = yield from together(look_alike(call, sample, dialect) for call in calls)
        evidence = replace(evidence, look_alikes=(yield from probe.after_swaps(swaps)))
    if text is None or not guesses:
        return evidence
    # Those readings score the gold text, which a gate must not see. It gets the model's own guesses.
    own = yield from together(guess(dialect, sample.question, probe.slot(at)) for at in probe.points)
    return replace(evidence, guesses=tuple(own))


def gold_tool(dialect: Dialect) -> str | None:
    """With gold crops the model picks no tool. The first function of a region is used, or else the zoom."""
    return next((tool.name for tool in dialect.tools if tool.takes == "region"), None)


def audit_item(
    dialect: Dialect, sample: Sample, settings: AuditSettings, *, exact: bool, can_force: bool
) -> Task[Record]:
    question = sample.question
    gold_crops = settings.crops == "gold"
    calls_made: dict[str, int] = {}
    rolled_out: set[str] = set()

    def seed(purpose: str) -> int:
        return seed_for(settings.seed, sample.id, purpose)

    def before_turn(arm: str, so_far: Trajectory) -> Task[bool]:
        """Count the calls so far. With gold crops, force the answer in every arm."""
        calls_made[arm] = len(so_far.calls)
        yield from ()
        return gold_crops

    def without_calls(arm: str) -> Task[Arm]:
        hook = partial(before_turn, arm)
        if arm == "not_run":
            trajectory = yield from without_running(dialect, question, seed("tool"), hook)
        else:
            own = without_image(dialect) if arm == "no_image" else dialect
            trajectory = yield from rollout(own, question, seed("direct"), tool=False, must_answer=hook)
        rolled_out.add(arm)
        return Arm(trajectory)

    def with_tool(arm: str, corruption: Corruption | None = None) -> Task[Arm]:
        own = with_placeholders(dialect) if arm == "placeholder" else dialect
        intervene = corrupting(corruption, seed(corruption), dialect, question) if corruption else None
        boxes = sample.boxes if gold_crops else ()
        start = calls_at(dialect, question, boxes, intervene, tool=gold_tool(dialect), image=sample.box_image)
        start = yield from observed(dialect, start, 0)
        hook = partial(before_turn, arm)
        # These arms share their sampling seed, so they diverge only when their observations differ.
        trajectory = yield from rollout(
            own, question, seed("tool"), start=start, intervene=intervene, must_answer=hook
        )
        forced = evidence = None
        wanted = "trajectory" in settings.levels or "placeholder" in settings.controls
        if trajectory.ending is Ending.CALL_LIMIT and wanted and can_force:
            at_limit = trajectory.until(trajectory.seen)
            forced = yield from rollout(own, question, seed("tool"), start=at_limit, must_answer=always)
        rolled_out.add(arm)
        if arm == "tool" and "step" in settings.levels:
            evidence = yield from gather_evidence(dialect, sample, trajectory, settings, exact=exact)
        return Arm(trajectory, forced, evidence)

    tasks = {"tool": with_tool("tool")}
    if "policy" in settings.levels:
        tasks["direct"] = without_calls("direct")
    if "trajectory" in settings.levels:
        tasks |= {corruption: with_tool(corruption, corruption) for corruption in settings.corruptions}
    tasks |= {
        arm: with_tool(arm) if arm == "placeholder" else without_calls(arm) for arm in settings.controls
    }
    # The other arms go on after one has failed, to show whether failures strike some arms only.
    results = yield from together(map(_or_error, tasks.values()))
    arms = {name: arm for name, arm in zip(tasks, results, strict=True) if isinstance(arm, Arm)}
    if len(arms) == len(tasks):
        return Record(sample, arms)
    error = next(result for result in results if isinstance(result, str))
    failed = tuple(name for name in tasks if name not in rolled_out)
    return Record(sample, error=error, failed_arms=failed, calls_made=calls_made["tool"])


def _or_error(arm: Task[Arm]) -> Task[Arm | str]:
    try:
        return (yield from arm)
    except BackendError as error:
        return str(error)


def graded(record: Record, dialect: Dialect) -> Task[Record]:
    """Ask the user's function about each rollout, or about each answer that a survey met."""
    sample, looks = record.sample, record.search.looks if record.search else ()

    def grades(rollouts: Iterable[Trajectory]) -> Task[tuple[bool, ...]]:
        asked = [Grade(sample.question.text, sample.answer, r.answer or "", sample, r) for r in rollouts]
        return tuple(verdict.correct for verdict in (yield from ask(asked)))

    def saying(answer: str) -> Trajectory:
        text = dialect.answer.prefix + as_answers(dialect, answer)[0] + dialect.answer.suffix
        return Trajectory((Turn(text),), (), Ending.ANSWERED, answer)

    arms, answers = {}, sorted({look.answer for look in looks if look.answer})
    try:
        for name, arm in record.arms.items():
            arms[name] = replace(arm, grades=(yield from grades(filter(None, (arm.trajectory, arm.forced)))))
        verdicts = dict(zip(answers, (yield from grades(map(saying, answers))), strict=True))
    except BackendError as error:
        return replace(record, error=f"the judge failed: {error}")
    return replace(record, arms=arms, verdicts=verdicts, error=None) if arms or looks else record


def judged(record: Record) -> Task[Record]:
    """Ask the judge, once each, about the free-text answers that no rule accepts."""
    sample = record.sample
    if not (sample.free_text and (record.arms or record.search)):
        return record
    arms = record.arms.values()
    given = {each.answer for arm in arms for each in (arm.trajectory, arm.forced) if each}
    given |= {own.answer for arm in arms if arm.evidence for own in arm.evidence.guesses if own}
    given |= {look.answer for look in record.search.looks} if record.search else set()
    doubtful = {answer for answer in given if answer and not sample.solved_by(Trajectory(answer=answer))}
    answers = sorted(doubtful - record.verdicts.keys())
    replies = yield [Judge(sample.question.text, " or ".join(sample.answers), answer) for answer in answers]
    verdicts = {a: r.correct for a, r in zip(answers, replies, strict=True) if isinstance(r, Verdict)}
    errors = (f"the judge failed: {reply.error}" for reply in replies if isinstance(reply, Failure))
    return replace(record, error=next(errors, None), verdicts=record.verdicts | verdicts)
