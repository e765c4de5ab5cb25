"""From a run's records to its `Summary`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.behaviour import behaviour
from veg_rl.audit.figures.causes import mode1_causes, wrong_priors, wrong_without_a_call
from veg_rl.audit.figures.looking import adaptiveness, against_fixed, aim, usual_place
from veg_rl.audit.figures.readout import Readout
from veg_rl.audit.figures.schema import (
    ArmFigures,
    BenchmarkScores,
    Category,
    ControlFigures,
    Guards,
    Part,
    PolicyLevel,
    Summary,
    TrajectoryLevel,
)
from veg_rl.audit.figures.stats import MISSING, Estimate, Mean, difference, mean, share
from veg_rl.audit.figures.steps import (
    accuracy_by_budget,
    by_reading,
    group_figures,
    placebo,
    step_level,
    sweep,
)
from veg_rl.audit.figures.trust import failed_items, flaws_of
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.counterfactuals import MAX_OVERLAP
from veg_rl.audit.store.folder import FORMAT_VERSION, Run
from veg_rl.data import benchmark_score
from veg_rl.errors import InputError
from veg_rl.nouns import Call, Ending, Group, Question
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import Thresholds


def summarise(run: Run, thresholds: Thresholds) -> Summary:
    """Items that failed are counted, and are in no figure. The warnings are added by `render`."""
    records, manifest = run.records, run.manifest
    if not records:
        raise InputError(f"{run.folder} holds no finished item")
    settings, dialect, benchmark = manifest.settings, manifest.dialect, manifest.items.benchmark
    bootstrap = partial(mean, seed=seed_for(settings.seed, "bootstrap"))
    arms = {name: _arm(records, name, bootstrap) for name in records[0].arms}
    pairs = [(record, record.diagnosis(thresholds)) for record in records if manifest.probed]
    diagnoses = [diagnosis for _, diagnosis in pairs]
    kinds = ([pair for pair in pairs if pair[0].sample.free_text is kind] for kind in (False, True))
    choices, free_text = (
        step_level(own, dialect, bootstrap, look_alike=settings.look_alike) for own in kinds
    )
    readout = Readout.of(diagnoses, dialect.decoding.temperature)
    corruptions = settings.corruptions if "trajectory" in settings.levels else ()
    parts = partial(_parts, records, thresholds if manifest.probed else None, dialect, bootstrap)
    summary = Summary(
        format_version=FORMAT_VERSION,
        model=manifest.model["name"],
        dialect=dialect.name,
        tools=_tools(records, dialect),
        wording=dialect.wording,
        crops=settings.crops,
        recorded=manifest.items.trajectories is not None,
        thresholds=Thresholds(**dict(thresholds)),
        n=len(records),
        errors=len(run.failures),
        images=len({record.image for record in records}),
        clusters=len({record.cluster for record in records}),
        mean_calls=arms["tool"].mean_calls,
        arms=arms,
        policy=_policy(records) if "policy" in settings.levels else None,
        trajectory={name: _corruption(records, name) for name in corruptions} or None,
        step=choices or free_text,
        step_free_text=free_text,
        groups={group.value: group_figures(pairs, group, dialect) for group in Group} if pairs else None,
        mode1_causes=mode1_causes(diagnoses) if pairs else None,
        wrong_priors=wrong_priors(diagnoses) if pairs else None,
        wrong_without_a_call=wrong_without_a_call(diagnoses) if pairs else None,
        guards=Guards(placebo=placebo(pairs), readout=readout) if pairs else None,
        sweep=sweep(diagnoses) if pairs else None,
        budget=accuracy_by_budget(diagnoses) if pairs else None,
        step_skipped=manifest.step_skipped,
        behaviour=behaviour(records, dialect) if settings.crops == "model" else None,
        aim=aim(records, dialect),
        usual_place=usual_place(records),
        adaptiveness=adaptiveness(records),
        categories=parts(lambda record: record.sample.category),
        benchmark=_benchmark(records, benchmark) if benchmark else None,
        usage=run.usage,
        flaws=flaws_of(run),
        warnings=[],
    )
    optional = {
        "controls": {name: _control(records, name) for name in settings.controls},
        "metric": " and ".join(sorted({r.sample.metric for r in records if r.sample.metric})),
        "seeds": run.seeds > 1 and run.seeds,
        "training_steps": parts(lambda record: record.training_step),
    }
    found = {name: value for name, value in optional.items() if value}
    return summary.model_copy(update=found | {"failures": failed_items(run, summary)})


def groups_by_seed(run: Run, thresholds: Thresholds, seeds: Sequence[int]) -> dict[str, list[str | None]]:
    """Each item's group under each seed of a pooled run. It is None where the item failed."""
    found = {(r.sample.id, r.seed): r.diagnosis(thresholds).group.value for r in run.records}
    return {item: [found.get((item, seed)) for seed in seeds] for item, _ in found}


def _tools(records: Sequence[Record], dialect: Dialect) -> list[str]:
    """A recorded rollout may call tools that the dialect does not know."""
    called = {call.tool for record in records for call in record.arms["tool"].trajectory.calls if call.tool}
    offered = {tool.name for tool in dialect.tools} | ({dialect.video.tool} if dialect.video else set())
    return [dialect.own_tool, *sorted(called | offered)]


def _accuracy(records: Sequence[Record], arm: str, *, forced: bool = False) -> Estimate:
    return share((r.cluster, r.correct(arm, forced=forced)) for r in records if arm in r.arms)


def _score(records: Sequence[Record], arm: str) -> Estimate:
    return share((record.cluster, record.score(arm)) for record in records if arm in record.arms)


def _has_metric(records: Sequence[Record]) -> bool:
    return any(record.sample.metric for record in records)


def _effect(records: Sequence[Record], arm: str, against: str = "tool", *, forced: bool = False) -> Estimate:
    return difference(
        (r.cluster, r.correct(arm, forced=forced) - r.correct(against, forced=forced))
        for r in records
        if against in r.arms
    )


def _if_forced(records: Sequence[Record], estimate: Estimate, *arms: str) -> Estimate:
    """Missing if a rollout at the limit could not be made to answer."""
    results = (record.arms[name] for record in records for name in arms)
    stuck = any(r.trajectory.ending is Ending.CALL_LIMIT and r.forced is None for r in results)
    return MISSING if stuck else estimate


def _control(records: Sequence[Record], arm: str) -> ControlFigures:
    return ControlFigures(
        acc=_accuracy(records, arm),
        ate=_effect(records, arm),
        over_direct=_effect(records, arm, "direct"),
        ate_forced=_if_forced(records, _effect(records, arm, forced=True), arm, "tool"),
    )


def _policy(records: Sequence[Record]) -> PolicyLevel:
    gains = [(record.cluster, record.tool_gain) for record in records]
    scores = {}
    if _has_metric(records):
        gained = ((r.cluster, r.score("tool") - r.score("direct")) for r in records if "direct" in r.arms)
        scores = {f"score_{arm}": _score(records, arm) for arm in ("tool", "direct")}
        scores["score_ate"] = difference(gained)
    return PolicyLevel(
        **scores,
        acc_tool=_accuracy(records, "tool"),
        acc_direct=_accuracy(records, "direct"),
        ate=difference(gains),
        won=share((cluster, gain > 0) for cluster, gain in gains if gain is not None),
        lost=share((cluster, gain < 0) for cluster, gain in gains if gain is not None),
    )


def _benchmark(records: Sequence[Record], name: str) -> BenchmarkScores:
    arms = records[0].arms
    scores = {arm: benchmark_score(name, [(r.sample, r.score(arm)) for r in records]) for arm in arms}
    return BenchmarkScores(name=name, scores=scores)


def _parts(
    records: Sequence[Record],
    thresholds: Thresholds | None,
    dialect: Dialect,
    bootstrap: Mean,
    key: Callable[[Record], str | int | None],
) -> dict[str, Category]:
    """The figures of each category, or of each training step. Without `thresholds` there are no readings."""

    def part(own: Sequence[Record]) -> Category:
        policy, probed = _policy(own), [record.diagnosis(thresholds) for record in own if thresholds]
        members = {group.value: [(d.sample.unit, d.group is group) for d in probed] for group in Group}
        return Category(
            **{name: getattr(policy, name) for name in policy.model_fields_set},
            n=len(own),
            mean_calls=bootstrap((r.cluster, len(r.arms["tool"].trajectory.calls)) for r in own),
            groups={
                group: Part(count=sum(member for _, member in rows), share=share(rows))
                for group, rows in members.items()
                if rows
            },
            by_reading=by_reading(probed, bootstrap),
            aim=against_fixed(own, dialect),
            adaptiveness=adaptiveness(own),
        )

    by_name = defaultdict(list)
    for record in records:
        if (name := key(record)) not in (None, ""):
            by_name[name].append(record)
    return {str(name): part(own) for name, own in sorted(by_name.items())}


def _arm(records: Sequence[Record], arm: str, bootstrap: Mean) -> ArmFigures:
    trajectories = [(record.cluster, record.arms[arm].trajectory) for record in records]
    endings = Counter(trajectory.ending for _, trajectory in trajectories)
    calls = [call for _, trajectory in trajectories for call in trajectory.calls]
    return ArmFigures(
        **({"score": _score(records, arm)} if _has_metric(records) else {}),
        acc=_accuracy(records, arm),
        mean_calls=bootstrap((cluster, len(trajectory.calls)) for cluster, trajectory in trajectories),
        unparsed=share((cluster, each.ending is Ending.NO_ANSWER) for cluster, each in trajectories),
        endings={ending.value: endings[ending] for ending in Ending},
        malformed_calls=sum(call.malformed for call in calls),
        dropped_calls=sum(call.dropped for call in calls),
        unlocated_calls=sum(call.unlocated for call in calls),
        tool_errors=sum(call.tool_failed for call in calls),
        passed_through_calls=sum(call.passed_through for call in calls),
    )


def _corruption(records: Sequence[Record], arm: str) -> TrajectoryLevel:
    trajectories = [(record.cluster, record.arms[arm].trajectory) for record in records]
    kept = [_kept(call, r.sample.question) for r in records for call in r.arms[arm].trajectory.calls]
    return TrajectoryLevel(
        acc=_accuracy(records, arm),
        ate=_effect(records, arm),
        hit_max=share((cluster, each.ending is Ending.CALL_LIMIT) for cluster, each in trajectories),
        acc_forced=_if_forced(records, _accuracy(records, arm, forced=True), arm),
        ate_forced=_if_forced(records, _effect(records, arm, forced=True), arm, "tool"),
        forced_unparsed=sum(forced.answer is None for r in records if (forced := r.arms[arm].forced)),
        barely_changed_calls=sum(part > MAX_OVERLAP for part in kept),
    )


def _kept(call: Call, question: Question) -> float:
    """The largest share of the requested region that a corrupted call's views still show."""
    requested = {question.photos[index].digest for index in call.photos}
    views = [view for view in call.views if view.fill == "photo" and view.photo.digest in requested]
    return max((call.box.overlap(view.box) for view in views if call.box), default=0)
