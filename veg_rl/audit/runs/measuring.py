"""`measure`: the step level of conversations in memory, for a notebook or another trainer."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, overload

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tasks import Task, drive, drive_freely, run, together
from veg_rl.audit.figures.readout import Readout
from veg_rl.audit.levels.arms import Arm, Record, gather_evidence, judged
from veg_rl.audit.levels.replay import Recording, recorded_turns, replayed
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.audit.preflight.checks import example
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.runner import check_setup, why_unscored
from veg_rl.audit.store.conversations import Conversations, place
from veg_rl.audit.store.workload import Workload
from veg_rl.errors import BackendError, InputError
from veg_rl.images import Box, Photo
from veg_rl.models.model import Model, Source
from veg_rl.models.services import OpenServices
from veg_rl.nouns import Trajectory
from veg_rl.protocol import is_exact
from veg_rl.seeds import keeping_random_state, seed_for

log = logging.getLogger(__name__)

_Given = Iterable[Mapping[str, Any]]
_Failed = InputError | BackendError
_AUDITS_ONLY = (
    "levels",
    "corruptions",
    "controls",
    "metric",
    "crops",
    "look_alike",
    "shuffle_options",
    "limit",
    "trajectories",
    "shard",
)
_CROPS_ASSUMED = "No tool result holds an image, so each that is not an error message is taken to be a crop."


@dataclass(frozen=True, repr=False)
class Measurement:
    """Its lists are the arguments of `step_credit`. It holds no model, and can be pickled.

    `gaps` and `saturated` hold None only where a server gave no reading. They are typed loosely, so that
    other callers need no cast.
    """

    _diagnosis: Diagnosis
    _turns: int  # how many the assistant took
    _files: Mapping[Photo, bytes]  # of the images that had no lasting file, for the notebook
    warnings: list[str]  # why its figures may mislead

    @property
    def id(self) -> str:
        return self._diagnosis.sample.id

    @property
    def gaps(self) -> list[Any]:
        """g_0 to g_n. For free text, the likelihood of the gold answer."""
        return list(self._diagnosis.gaps)

    @property
    def vegs(self) -> list[float | None]:
        """One for each call. None if it is malformed or has no counterfactual, or if a reading is missing."""
        return [step.veg for step in self._diagnosis.steps]

    @property
    def saturated(self) -> list[Any]:
        """For each call, whether the model was sure of the right answer just before its observation."""
        return [step.saturated for step in self._diagnosis.steps]

    @property
    def malformed(self) -> list[bool]:
        return [call.malformed for call in self._diagnosis.trajectory.calls]

    @property
    def boxes(self) -> list[Box | None]:
        """The region that each call asked for, in pixels of the upright image."""
        return [call.box for call in self._diagnosis.trajectory.calls]

    @property
    def group(self) -> str:
        return self._diagnosis.group.value

    @property
    def correct(self) -> bool:
        return self._diagnosis.correct

    def by_turn(self, credit: Sequence[float]) -> list[float]:
        """From each call's credit to each turn's, as `turn_advantages` takes it."""
        pairs = list(zip(self._diagnosis.trajectory.calls, credit, strict=True))
        return [sum((own for call, own in pairs if call.turn == turn), 0.0) for turn in range(self._turns)]

    def __repr__(self) -> str:
        gaps, vegs = ([value and round(value, 4) for value in own] for own in (self.gaps, self.vegs))
        found = f"group={self.group!r}, {gaps=}, {vegs=}, saturated={self.saturated}, correct={self.correct}"
        return f"Measurement(id={self.id!r}, {found})"

    def _repr_html_(self) -> str:
        from veg_rl.audit.render.notebook import as_html

        return as_html(self._diagnosis, self._files, self.warnings)


def measure(
    model: Source | Model,
    messages: Sequence[Any],
    answer: str,
    options: Sequence[str] | None = None,
    *,
    id: str | int | None = None,
    question: str | None = None,
    image: Any = None,
    **settings: Any,
) -> Measurement:
    """The gaps, VEGs and group of one conversation, as `veg-rl audit --trajectories` finds them.

    `model` is a loaded `(model, processor)` pair, or anything that `run_audit` takes. `messages` are
    OpenAI-style, and `answer` is the gold letter or text. The question, its options and its image are read
    from the first user message unless they are given. The image must have its full resolution, because
    every crop is cut from it again. `id` and `seed` set the random crops. Other keywords, such as `dialect`
    and `base_url`, are those of `run_audit`. The model and the random state are left as they were.
    """
    item = {"answer": answer, "options": options, "id": id, "question": question, "image": image}
    return measure_batch(model, [{"messages": messages, **item}], return_exceptions=False, **settings)[0]


@overload
def measure_batch(
    model: Source | Model,
    conversations: _Given,
    *,
    return_exceptions: Literal[False] = False,
    **settings: Any,
) -> list[Measurement]: ...
@overload
def measure_batch(
    model: Source | Model, conversations: _Given, *, return_exceptions: bool, **settings: Any
) -> Sequence[Measurement | _Failed]: ...
def measure_batch(
    model: Source | Model, conversations: _Given, *, return_exceptions: bool = False, **settings: Any
) -> Sequence[Measurement | _Failed]:
    """`measure` for each conversation, in order. What they have in common is computed once.

    Each is a dict of `measure`'s arguments: `messages`, `answer`, and optionally `options`, `id`, `question`
    and `image`. One that does not fit the dialect, or that the model cannot read, raises an error. With
    `return_exceptions`, that error takes its place in the list. Give a `Model` to keep it open between calls.
    """
    if isinstance(conversations, Mapping | str):
        raise InputError("`conversations` must be a list of dicts, each with `messages` and `answer`")
    if unfit := [name for name in _AUDITS_ONLY if settings.get(name) is not None]:
        raise InputError(f"`{unfit[0]}` applies to an audit, and not to `measure`")
    conversations = list(conversations)  # the caller's generator may sample, and its draws must count
    with keeping_random_state(), TemporaryDirectory(prefix="veg-rl-") as scratch:
        plan, folder = AuditPlan.of(model, None, None, settings), Path(scratch).resolve()
        with plan.model.closed_after(unless=model):
            dialect = plan.offered_dialect()
            recordings = Conversations(dialect, folder, plan.image_root).read(conversations)
            with closing(OpenServices(plan.services, dialect, folder / "made")) as services:
                batch = _Batch(plan, dialect, recordings, services, folder, return_exceptions)
                return batch.measured()


class _Batch:
    """Each conversation is known by its index, because siblings share their id."""

    def __init__(
        self,
        plan: AuditPlan,
        dialect: Dialect,
        recordings: Sequence[Recording],
        services: OpenServices,
        scratch: Path,
        return_exceptions: bool,
    ) -> None:
        self._plan, self._dialect, self._recordings, self._services = plan, dialect, recordings, services
        self._scratch, self._return_exceptions = scratch, return_exceptions
        self._replays: dict[int, tuple[Dialect, Trajectory]] = {}
        self._diagnoses: dict[int, Diagnosis] = {}
        self._failures: dict[int, _Failed] = {}
        self._content = cache(Path.read_bytes)  # siblings' results share one copy of their image

    def measured(self) -> list[Measurement | _Failed]:
        indices = range(len(self._recordings))
        # Replaying needs no model, so a conversation that does not fit is refused before any weights load.
        run(None, together(map(self._replay, indices)), self._services.handlers)
        if self._replays:
            self._probe_all()
            for warning in self._warnings(list(self._diagnoses)):
                log.warning("%s", warning)
        return [self._failures.get(index) or self._measurement(index) for index in indices]

    def _replay(self, index: int) -> Task[None]:
        recording = self._recordings[index]
        seed = seed_for(self._plan.settings.seed, recording.sample.id, "tool")
        try:
            self._replays[index] = yield from replayed(self._dialect, recording, seed)
        except BackendError as error:
            self._fail(index, InputError, error)

    def _probe_all(self) -> None:
        model, dialect, handlers = self._plan.model, self._dialect, self._services.handlers
        recordings = {str(index): self._recordings[index] for index in self._replays}
        work = Workload(None, None, [r.sample for r in recordings.values()], self._plan.settings, recordings)
        backend = model.backend(dialect, example(dialect, work.samples[0].question, called=False))
        described = {} if model.in_process else backend.describe()  # a loaded model's would hash its weights
        if why := why_unscored(described, work.samples):
            raise InputError(f"nothing can be measured: {why}")
        if not self._plan.skip_check:
            check_setup(backend, dialect, work)
        # Conversations about one image run together, while its pixels and their prompt are cached.
        order = sorted(self._replays, key=lambda index: self._recordings[index].sample.question.photo.digest)
        tasks = [self._probe(index, is_exact(described)) for index in order]
        width = min(model.width, len(tasks)) if model.served else len(tasks)
        list((drive_freely if model.served else drive)(backend, tasks, width, handlers))

    def _probe(self, index: int, exact: bool) -> Task[None]:
        (dialect, trajectory), settings = self._replays[index], self._plan.settings
        sample = self._recordings[index].sample
        try:
            evidence = yield from gather_evidence(
                dialect, sample, trajectory, settings, exact=exact, guesses=False
            )
        except BackendError as error:
            return self._fail(index, BackendError, error)
        record = Record(sample, {"tool": Arm(trajectory, evidence=evidence)})
        if "judge" in self._services.described:
            record = yield from judged(record)
        if record.error is not None:
            return self._fail(index, BackendError, record.error)
        self._diagnoses[index] = record.diagnosis(settings.thresholds)

    def _fail(self, index: int, kind: type[_Failed], cause: object) -> None:
        self._failures[index] = kind(f"{place(index).where}: {cause}")
        if not self._return_exceptions:
            raise self._failures[index] from None

    def _measurement(self, index: int) -> Measurement:
        diagnosis = self._diagnoses[index]
        swaps = (swap for own in diagnosis.evidence.counterfactuals for swap in own)
        views = [view for call in diagnosis.trajectory.calls for view in (*call.views, *call.returned)]
        views += [view for swap in swaps for view in (*swap.views, *swap.returned)]
        photos = {*diagnosis.sample.question.photos, *(view.made or view.photo for view in views)}
        files = {p: self._content(Path(p.path)) for p in photos if Path(p.path).is_relative_to(self._scratch)}
        turns = len(recorded_turns(self._dialect, self._recordings[index]))
        return Measurement(diagnosis, turns, files, self._warnings([index]))

    def _warnings(self, indices: Sequence[int]) -> list[str]:
        """The readout guard's, but for its test of the answers given, which takes many rollouts."""
        diagnoses = [self._diagnoses[index] for index in indices]
        readout = Readout.of(diagnoses, temperature=0)
        readout.agreement = readout.expected_agreement = 1
        cropped = any(call.shown for each in diagnoses for call in each.trajectory.calls)
        return readout.problems + [_CROPS_ASSUMED] * (cropped and not self._recordings[0].shows_images)
