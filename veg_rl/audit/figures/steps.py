"""The figures of the step level: VEG, the groups, their guards, the threshold sweep and accuracy by calls."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.behaviour import habits
from veg_rl.audit.figures.schema import (
    Budget,
    CallFigures,
    GroupFigures,
    LookAlike,
    Placebo,
    StepLevel,
    ToolFigures,
)
from veg_rl.audit.figures.stats import Mean, difference, share
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.counterfactuals import MAX_OVERLAP, corrupt, overlap
from veg_rl.audit.levels.veg import Diagnosis, Step
from veg_rl.nouns import Ending, Group, Trajectory
from veg_rl.settings.audit import Thresholds

POSITIONS = {"1": 1, "2": 2, "3": 3, "4+": 4}
_SWEEP = (0.8, 0.9, 0.95, 0.99), (0.005, 0.01, 0.02, 0.05)  # tau_sat, epsilon

_Pairs = Sequence[tuple[Record, Diagnosis]]


def step_level(
    pairs: _Pairs, dialect: Dialect, bootstrap: Mean, *, look_alike: bool = False
) -> StepLevel | None:
    """The figures of one kind of item, or None if there are none. Gaps and likelihoods are never pooled."""
    if not pairs:
        return None
    _, first = pairs[0]
    tau_sat, epsilon = first.cutoffs
    calls = [(record.cluster, d, step) for record, d in pairs for step in d.steps]
    of_calls = partial(_of_calls, bootstrap=bootstrap)

    def split(key: Callable[[Diagnosis, Step], object], parts: Mapping[str, int]) -> dict[str, CallFigures]:
        return {
            name: of_calls([(cluster, step) for cluster, d, step in calls if key(d, step) == part])
            for name, part in parts.items()
        }

    def of_tools(own: Sequence[tuple[str, Diagnosis, Step]], *, pooled: bool = False) -> ToolFigures:
        """dM_real is over the same calls as VEG wherever there is one, so that the three means add up."""
        steps = [(cluster, step) for cluster, _, step in own]
        scored = [(cluster, step) for cluster, step in steps if step.swapped]
        measured = scored if scored or pooled else steps
        return ToolFigures(
            **dict(of_calls(steps)),
            mean_dm_real=bootstrap((cluster, step.dm_real) for cluster, step in measured),
            mean_dm_cf=bootstrap((cluster, step.dm_cf) for cluster, step in scored),
            passed_through=sum(step.passed_through for _, step in steps),
            unmatched=sum(_unmatched(d, step.position - 1, dialect) for _, d, step in own),
            tool_errors=sum(d.trajectory.calls[step.position - 1].tool_failed for _, d, step in own),
        )

    tools = sorted({step.tool or "" for *_, step in calls})  # the dialect's own comes first
    return StepLevel(
        **dict(of_tools(calls, pooled=True)),
        reading=first.reading,
        tau_sat=tau_sat,
        epsilon=epsilon,
        n=len(pairs),
        poer=share((record.cluster, d.poer) for record, d in pairs),
        mean_vmax=bootstrap((record.cluster, d.v_max) for record, d in pairs),
        by_position=split(lambda _, step: min(step.position, len(POSITIONS)), POSITIONS),
        by_outcome=split(lambda d, _: d.correct, {"correct": True, "wrong": False}),
        by_saturation=split(lambda _, step: step.saturated, {"saturated": True, "unsaturated": False}),
        by_tool={
            tool or dialect.own_tool: of_tools([each for each in calls if (each[-1].tool or "") == tool])
            for tool in tools
        },
        look_alike=_look_alike(calls, bootstrap) if look_alike else None,
    )


def by_reading(diagnoses: Sequence[Diagnosis], bootstrap: Mean) -> dict[str, CallFigures]:
    """The calls of some items, apart for each kind of item among them."""
    return {
        reading: _of_calls(
            [(d.sample.unit, step) for d in diagnoses if d.reading == reading for step in d.steps], bootstrap
        )
        for reading in sorted({d.reading for d in diagnoses})
    }


def _of_calls(steps: Sequence[tuple[str, Step]], bootstrap: Mean) -> CallFigures:
    vegs = [(cluster, step.veg) for cluster, step in steps if step.veg is not None]
    return CallFigures(
        calls=len(steps),
        scored=len(vegs),
        mean_veg=bootstrap(vegs),
        saturated=share((cluster, step.saturated) for cluster, step in steps),
        wasted=share((cluster, step.wasted) for cluster, step in steps),
        harmful=share((cluster, step.harmful) for cluster, step in steps),
    )


def against_look_alike(diagnosis: Diagnosis, step: Step) -> Step:
    """The step with its look-alike in place of its random crops. Without one, it has no VEG."""
    own = diagnosis.evidence.look_alikes[step.position - 1 : step.position]
    gaps = tuple(swap.reading.gap(diagnosis.sample.gold) for swaps in own for swap in swaps if swap.reading)
    return replace(step, swapped=gaps)


def _look_alike(calls: Sequence[tuple[str, Diagnosis, Step]], bootstrap: Mean) -> LookAlike:
    both = [(cluster, against_look_alike(d, step), step) for cluster, d, step in calls if step.swapped]
    both = [(cluster, alike, random) for cluster, alike, random in both if alike.swapped]
    return LookAlike(
        scored=len(both),
        mean_veg=bootstrap((cluster, alike.veg) for cluster, alike, _ in both),
        mean_dm_cf=bootstrap((cluster, alike.dm_cf) for cluster, alike, _ in both),
        random_veg=bootstrap((cluster, random.veg) for cluster, _, random in both),
        random_dm_cf=bootstrap((cluster, random.dm_cf) for cluster, _, random in both),
        veg_difference=bootstrap((cluster, fmean(r.swapped) - fmean(a.swapped)) for cluster, a, r in both),
    )


def _unmatched(diagnosis: Diagnosis, index: int, dialect: Dialect) -> bool:
    """A named tool's call has no counterfactual, although its region could be moved."""
    call = diagnosis.trajectory.calls[index]
    if not (call.tool and call.views) or call.error is not None or diagnosis.evidence.counterfactuals[index]:
        return False
    return overlap(call, corrupt(call, "random_crop", 0, dialect, diagnosis.sample.question)) <= MAX_OVERLAP


def group_figures(pairs: _Pairs, group: Group, dialect: Dialect) -> GroupFigures:
    rows = [(record.cluster, diagnosis.group is group, record.tool_gain) for record, diagnosis in pairs]
    members = [record for record, diagnosis in pairs if diagnosis.group is group]
    return GroupFigures(
        **(dict(habits(members, dialect)) if pairs[0][0].own_calls else {}),
        count=len(members),
        wasted_calls=sum(diagnosis.wasted for _, diagnosis in pairs if diagnosis.group is group),
        share=share((cluster, member) for cluster, member, _ in rows),
        mean_delta=difference((cluster, gain) for cluster, member, gain in rows if member),
        # Share times mean delta, as a mean over all items. So the contributions sum to the policy ATE.
        contribution=difference((cluster, gain and gain * member) for cluster, member, gain in rows),
    )


def placebo(pairs: _Pairs) -> Placebo:
    rows = [(record.cluster, d.group is Group.CALIBRATED, d) for record, d in pairs]
    return Placebo(
        calibrated=share((cluster, d.placebo) for cluster, _, d in rows),
        calibrated_net=difference((cluster, d.calibrated_net) for cluster, _, d in rows),
        calibrated_correct=share((cluster, member and d.correct) for cluster, member, d in rows),
        calibrated_wrong=share((cluster, member and not d.correct) for cluster, member, d in rows),
    )


def swept(own: Thresholds, *, free_text: bool) -> Iterator[tuple[tuple[float, float], Thresholds]]:
    """A grid of tau_sat and epsilon for one kind of item."""
    names = ("tau_sat_text", "epsilon_text") if free_text else ("tau_sat", "epsilon")
    for point in product(*_SWEEP):
        yield point, own.model_copy(update=dict(zip(names, point, strict=True)))


def sweep(diagnoses: Sequence[Diagnosis]) -> list[dict[str, float]]:
    """Each group's share over a grid of the thresholds that `step` uses."""
    rows, free_text = [], all(diagnosis.sample.free_text for diagnosis in diagnoses)
    for (tau_sat, epsilon), thresholds in swept(diagnoses[0].thresholds, free_text=free_text):
        groups = Counter(replace(diagnosis, thresholds=thresholds).group for diagnosis in diagnoses)
        shares = {group.value: groups[group] / len(diagnoses) for group in Group}
        rows.append({"tau_sat": tau_sat, "epsilon": epsilon, **shares})
    return rows


def accuracy_by_budget(diagnoses: Sequence[Diagnosis]) -> list[Budget] | None:
    """Every budget is measured on the same items: those with no missing reading."""
    budgets = range(1 + max(diagnosis.trajectory.seen for diagnosis in diagnoses))
    rows = [(d.sample.unit, [right_within(d, calls) for calls in budgets]) for d in diagnoses]
    if not (rows := [(cluster, own) for cluster, own in rows if None not in own]):
        return None
    return [
        Budget(calls=calls, n=len(rows), acc=share((cluster, own[calls]) for cluster, own in rows))
        for calls in budgets
    ]


def right_within(diagnosis: Diagnosis, calls: int) -> bool | None:
    trajectory, sample, evidence = diagnosis.trajectory, diagnosis.sample, diagnosis.evidence
    if len(trajectory.calls) + (trajectory.ending is Ending.CALL_LIMIT) <= calls:
        return diagnosis.correct
    point = min(calls, trajectory.seen)
    if not sample.free_text:
        reading = evidence.readings[point]
        return None if reading is None else reading.leader == sample.gold
    if not evidence.guesses:
        return None
    guess = evidence.guesses[point]
    return guess is not None and sample.solved_by(Trajectory(answer=guess.answer), diagnosis.accepted)
