"""The tables of one run."""

from collections.abc import Mapping, Sequence

from veg_rl.audit.figures.behaviour import REPEATED, TINY
from veg_rl.audit.figures.looking import MATCHED, SHOWN
from veg_rl.audit.figures.schema import (
    Accuracy,
    Adaptiveness,
    Aim,
    ArmFigures,
    BenchmarkScores,
    Budget,
    Category,
    ControlFigures,
    FixedAim,
    GroupFigures,
    Guards,
    Habits,
    LookAlike,
    Part,
    PolicyLevel,
    StepLevel,
    Summary,
    ToolFigures,
    TrajectoryLevel,
    WrongPriors,
)
from veg_rl.audit.render import category_tables
from veg_rl.audit.render.named_figures import FIGURES
from veg_rl.audit.render.series_tables import published
from veg_rl.audit.render.tables import (
    CAUSE_NAMES,
    CONTROL_NAMES,
    COUNT,
    GAP,
    GROUP_NAMES,
    POINTS,
    RATE,
    SHORT_NAMES,
    Cell,
    Table,
    counted,
)

_FOR_SCALE = ("with_tool", "direct", "random_crop_accuracy", "gap", "mode1", "calibrated")


def summary_tables(summary: Summary) -> list[Table]:
    named = len(summary.tools) > 1
    tables = [_arms(summary.arms)]
    if named:
        tables.append(_outcomes(summary.arms))
    if summary.policy and summary.policy.won.value is not None:
        tables.append(_gain_and_harm(summary.policy))
    if summary.metric:
        tables.append(_scores(summary.metric, summary.arms, summary.policy))
    if summary.controls:
        tables.append(_controls(summary.controls))
    if summary.training_steps:
        tables += category_tables.over_training(summary.training_steps)
    if summary.benchmark:
        tables.append(_benchmark(summary.benchmark))
    if summary.categories:
        tables += [_categories(summary.categories), *category_tables.of_one_run(summary.categories)]
    if summary.trajectory:
        tables.append(_corruptions(summary.trajectory))
    if summary.step and summary.groups and summary.guards:
        tables += map(_calls, summary.step_levels)
        tables += (_tools(step) for step in summary.step_levels if named and step.by_tool)
        tables += (_look_alike(step, step.look_alike) for step in summary.step_levels if step.look_alike)
        tables += [_groups(summary.groups), _guards(summary.step, summary.guards)]
    if summary.mode1_causes and any(part.count for part in summary.mode1_causes.values()):
        tables.append(_causes(summary.mode1_causes))
    if summary.wrong_priors and summary.wrong_priors.count:
        tables.append(_wrong_priors(summary.wrong_priors))
    if summary.behaviour and summary.mean_calls.value:
        tables += [_habits(summary.behaviour, summary.groups or {}), _by_calls(summary.behaviour.by_calls)]
    if summary.aim and summary.mean_calls.value:
        tables.append(_aim(summary.aim))
    if summary.aim and summary.aim.fixed:
        tables.append(
            _fixed({"All items": summary.aim.fixed} | {n: c.aim for n, c in summary.categories.items()})
        )
    if summary.adaptiveness:
        kinds = {name: category.adaptiveness for name, category in summary.categories.items()}
        tables.append(_adaptiveness({"All items": summary.adaptiveness} | kinds))
    return tables


def all_tables(summary: Summary) -> list[Table]:
    """The summary's tables, plus those that are too long for a terminal."""
    budget = [_budget(summary.budget)] if summary.budget else []
    sweep = [sweep_table(summary.sweep)] if summary.sweep else []
    return [*summary_tables(summary), *budget, *sweep, _published()]


def sweep_table(rows: Sequence[Mapping[str, float]]) -> Table:
    return Table(
        "Group shares at other thresholds, %",
        ["Saturation", "Least VEG", *SHORT_NAMES.values()],
        [[f"{r['tau_sat']:g}", f"{r['epsilon']:g}", *(RATE(r[g]) for g in GROUP_NAMES)] for r in rows],
        "The first threshold is the gap above which a call is saturated, and the second the least VEG that "
        "counts. A conclusion that holds in only one row depends on the thresholds.",
        labels=2,
    )


def _arms(arms: Mapping[str, ArmFigures]) -> Table:
    ends = {name: [arm.endings["call_limit"], arm.endings["token_limit"]] for name, arm in arms.items()}
    return Table(
        "Arms",
        ["", "Accuracy %", "Calls an item", "Unparsed %", "Call limit", "Token limit"],
        [[n, RATE(a.acc), COUNT(a.mean_calls), RATE(a.unparsed.value), *ends[n]] for n, a in arms.items()],
        "The direct arm has no tool. The last three columns are rollouts that ended with no answer; they "
        "count as wrong.",
    )


def _scores(metric: str, arms: Mapping[str, ArmFigures], policy: PolicyLevel | None) -> Table:
    rows: list[list[Cell]] = [[name, RATE(arm.score)] for name, arm in arms.items()]
    rows += [["tool minus direct, points", POINTS(policy.score_ate)]] if policy else []
    note = "Accuracy and the groups count an answer as right if it gets a full score, or if it matches."
    return Table(f"Score by {metric}", ["", "Score %"], rows, note, stem="scores")


def _controls(controls: Mapping[str, ControlFigures]) -> Table:
    return Table(
        "Controls",
        ["", "Accuracy %", "Minus tool, points", "Minus direct, points"],
        [[name, RATE(own.acc), POINTS(own.ate), POINTS(own.over_direct)] for name, own in controls.items()],
        " ".join(f"{name}: {CONTROL_NAMES[name].lower()}." for name in controls) + " All are paired by item.",
    )


def _outcomes(arms: Mapping[str, ArmFigures]) -> Table:
    return Table(
        "Failed and passed-through calls",
        ["", "Malformed", "Tool errors", "Passed through"],
        [
            [n, a.malformed_calls, a.tool_errors, a.passed_through_calls]
            for n, a in arms.items()
            if n not in ("direct", "no_image", "not_run")
        ],
        "A tool error is a well-formed call on which the tool's function failed. A call passes through if "
        "its tool takes no region, as a search does, so that no random crop can stand in for its result.",
    )


def _gain_and_harm(policy: PolicyLevel) -> Table:
    return Table(
        "Gain and harm",
        ["", "Share of items %"],
        [["Right only with the tool", RATE(policy.won)], ["Right only without it", RATE(policy.lost)]],
        "The policy ATE is the first minus the second. Above temperature 0, sampling alone adds to both.",
    )


def shown_causes(causes: Mapping[str, Part]) -> dict[str, Part]:
    """One cause needs a named tool, and is listed only if it occurs."""
    return {name: part for name, part in causes.items() if part.count or name != "no_result"}


def _causes(causes: Mapping[str, Part]) -> Table:
    return Table(
        "Causes of Mode 1",
        ["", "Rollouts", "Share of all %"],
        [[CAUSE_NAMES[name], part.count, RATE(part.share)] for name, part in shown_causes(causes).items()],
        f"A rollout aimed well if one of its crops covers {SHOWN:.0%} of a gold box, or matches a "
        "survey's box. Its aim is unknown if the item has neither, or if the region that a program cut is "
        "unknown.",
    )


def _wrong_priors(priors: WrongPriors) -> Table:
    return Table(
        "Confidently wrong priors",
        ["", "Share %"],
        [
            ["Items on which the model starts sure and wrong", RATE(priors.share)],
            ["Of those, it calls anyway", RATE(priors.looks)],
            ["Of those with a call, it ends right", RATE(priors.rescued)],
        ],
        f"The run has {counted(priors.count, 'such item')}. A gate or a penalty on calls would lose these "
        "rescues first, because the model is as confident on them as when it knows the answer.",
    )


def _benchmark(benchmark: BenchmarkScores) -> Table:
    scores = benchmark.scores
    return Table(
        f"The score of {benchmark.name}, %",
        ["", *scores],
        [[name, *(RATE(arm[name]) for arm in scores.values())] for name in scores["tool"]],
        "Weighted as the benchmark does, over the items of this run.",
    )


def _categories(rows: Mapping[str, Category]) -> Table:
    return Table(
        "Categories",
        ["", "Items", "Tool %", "Direct %", "ATE, points"],
        [[name, r.n, RATE(r.acc_tool), RATE(r.acc_direct), POINTS(r.ate)] for name, r in rows.items()],
    )


def _corruptions(arms: Mapping[str, TrajectoryLevel]) -> Table:
    return Table(
        "Trajectory level",
        ["", "ATE, points", "HitMax %", "Forced accuracy %", "Forced ATE, points"],
        [
            [n, POINTS(a.ate), RATE(a.hit_max), RATE(a.acc_forced), POINTS(a.ate_forced)]
            for n, a in arms.items()
        ],
        "Every region that a tool is given is replaced. For the forced figures, a rollout that hit the "
        "call limit is made to answer, which separates lost evidence from truncation.",
    )


def _titled(title: str, step: StepLevel) -> str:
    return title + (" of free text, in likelihoods" if step.reading == "likelihood" else "")


def _calls(step: StepLevel) -> Table:
    positions = {f"call {name}": row for name, row in step.by_position.items()}
    rows = {"all": step, **positions, **step.by_outcome, **step.by_saturation}
    return Table(
        _titled("Step level", step),
        ["", "Calls", "Scored", "Mean VEG", "Saturated %", "Wasted %", "Harmful %"],
        [
            [name, r.calls, r.scored, GAP(r.mean_veg), *map(RATE, (r.saturated, r.wasted, r.harmful))]
            for name, r in rows.items()
        ],
        f"Calls by their position, by the rollout's answer, and by saturation. Saturated: the {step.reading} "
        f"before the call was above {step.tau_sat:g}. Wasted: |VEG| < {step.epsilon:g}. Harmful: "
        f"VEG < -{step.epsilon:g}. Calls with no VEG count only under Saturated.",
    )


def _tools(step: StepLevel) -> Table:
    def row(name: str, tool: ToolFigures) -> list[Cell]:
        means = map(GAP, (tool.mean_veg, tool.mean_dm_real, tool.mean_dm_cf.value))
        rates = (RATE(rate.value) for rate in (tool.saturated, tool.wasted, tool.harmful))
        return [name, tool.calls, tool.scored, *means, *rates]

    return Table(
        _titled("Tools", step),
        ["", "Calls", "Scored", "Mean VEG", "dM_real", "dM_cf", "Saturated %", "Wasted %", "Harmful %"],
        [row(name, tool) for name, tool in step.by_tool.items()],
        f"dM_real and dM_cf are the changes of {step.reading} with the real result and with a random "
        "crop's, over the scored calls. A tool that takes no region has only a dM_real, over the calls that "
        "passed through.",
    )


def _look_alike(step: StepLevel, figures: LookAlike) -> Table:
    scored = figures.scored
    return Table(
        _titled("Look-alike crops", step),
        ["", "Scored", "Mean VEG", "dM_cf"],
        [
            ["Look-alike", scored, GAP(figures.mean_veg), GAP(figures.mean_dm_cf)],
            ["Random crops", scored, GAP(figures.random_veg), GAP(figures.random_dm_cf)],
            ["Difference", scored, GAP(figures.veg_difference), ""],
        ],
        "On the calls that have both. The look-alike is the region that is most like the real crop, and "
        "overlaps neither it nor a gold box. It may show a decoy, so no other figure uses it.",
    )


def _groups(groups: Mapping[str, GroupFigures]) -> Table:
    return Table(
        "Groups",
        ["", "Share %", "Tool - direct, points", "Contribution, points"],
        [
            [GROUP_NAMES[n], RATE(g.share), POINTS(g.mean_delta), POINTS(g.contribution)]
            for n, g in groups.items()
        ],
        "The contributions sum to the policy-level ATE. Groups are defined with the gold answer, so this "
        "split describes the effect; it is not a causal estimate.",
    )


def _guards(step: StepLevel, guards: Guards) -> Table:
    placebo, readout = guards.placebo, guards.readout
    return Table(
        "Other measures and guards",
        ["", "Value"],
        [
            [f"Change of {step.reading} with the real crop", GAP(step.mean_dm_real)],
            [f"Change of {step.reading} with a random crop", GAP(step.mean_dm_cf)],
            ["Largest VEG of a trajectory", GAP(step.mean_vmax)],
            ["POER: saturated calls after the first, %", RATE(step.poer)],
            ["Calibrated and right, %", RATE(placebo.calibrated_correct)],
            ["Calibrated and wrong, %", RATE(placebo.calibrated_wrong)],
            ["Calibrated under the placebo, %", RATE(placebo.calibrated)],
            ["Calibrated net of the placebo, points", POINTS(placebo.calibrated_net)],
            ["Probability on the options' letters, %", RATE(readout.mass)],
            ["Last reading agrees with the answer, %", RATE(readout.agreement)],
            ["Agreement expected at this temperature, %", RATE(readout.expected_agreement)],
        ],
        "The placebo treats a random crop as the real one, so its Calibrated share is due to chance. POER "
        "is a mean over the rollouts that call, of each one's share of such calls.",
    )


def _habits(overall: Habits, groups: Mapping[str, GroupFigures]) -> Table:
    calling = {GROUP_NAMES[name]: row for name, row in groups.items() if name != "no_call" and row.count}
    rows = {"All rollouts": overall, **calling}
    return Table(
        "Behaviour",
        ["", "Answer named first %", "Tiny crops %", "Repeated crops %"],
        [[name, *map(RATE, (r.answer_first, r.tiny_crops, r.repeated_crops))] for name, r in rows.items()],
        "Answer named first: the reasoning before the first call singles out the final answer. A tiny crop "
        f"is under {TINY:.0%} of the image. A repeated one has an IoU over {REPEATED:g} with an earlier one.",
    )


def _aim(aim: Aim) -> Table:
    gold = (
        f"On the {counted(aim.n - aim.by_survey, 'item')} with gold boxes. A crop shows the answer if it "
        f"covers {SHOWN:.0%} of one of them."
    ) * (aim.n > aim.by_survey)
    surveyed = (
        f"On the {counted(aim.by_survey, 'item')} with a survey's boxes, a crop shows the answer if it and "
        f"one of them share {MATCHED:.0%} of the smaller."
    ) * bool(aim.by_survey)
    return Table(
        "Aim",
        ["", "Show the answer %", "Gold box covered %"],
        [
            ["Crops", RATE(aim.crop_hits), RATE(aim.coverage)],
            ["Random crops", RATE(aim.counterfactual_hits), ""],
        ],
        " ".join(
            filter(None, [gold, surveyed, "A random crop that shows it too lowers the VEG of a good call."])
        ),
    )


def _fixed(rows: Mapping[str, FixedAim | None]) -> Table:
    return Table(
        "Aim against a fixed crop",
        ["", "Rollouts", "First crop hits %", "Best fixed crop %", "Lead, points"],
        [
            [name, row.n, RATE(row.first_crop_hits), RATE(row.fixed_crop_hits), POINTS(row.lead)]
            for name, row in rows.items()
            if row
        ],
        "The fixed crop has the size of the model's usual crop. Its place is the best for the row's own "
        "items, which favours it.",
    )


def _adaptiveness(rows: Mapping[str, Adaptiveness | None]) -> Table:
    return Table(
        "Adaptiveness",
        ["", "Need none", "No call %", "Need a crop", "Call %", "Adaptiveness"],
        [
            [name, row.need_none, RATE(row.no_call), row.need_crop, RATE(row.call), RATE(row.score)]
            for name, row in rows.items()
            if row
        ],
        "The mean of the rate of no call where the survey found that none is needed, and of a call where one "
        "is. Calling always, never or at random scores 50.",
    )


def _by_calls(rows: Mapping[str, Accuracy]) -> Table:
    return Table(
        "Accuracy by number of calls",
        ["", "Rollouts", "Accuracy %"],
        [[int(name) if name.isdecimal() else name, row.n, RATE(row.acc)] for name, row in rows.items()],
        "Harder items draw more calls, so this table does not show the effect of calling.",
    )


def _budget(rows: Sequence[Budget]) -> Table:
    return Table(
        "Accuracy against the call budget",
        ["Calls allowed", "Items", "Accuracy %"],
        [[row.calls, row.n, RATE(row.acc)] for row in rows],
        "A rollout that goes past the budget is scored by the likeliest answer of its reading at the budget.",
    )


def _published() -> Table:
    columns = {FIGURES[key].path: FIGURES[key] for key in _FOR_SCALE}
    return Table(
        "Published figures on V*",
        ["", *(own.heading for own in columns.values())],
        [
            [model, *(own.level(figures.get(path)) for path, own in columns.items())]
            for model, figures in published()["vstar"].items()
            if columns.keys() & figures.keys()
        ],
        "Wang, Peng, Wei and Lu (arXiv 2608.06270), from a summary of the paper, and not reproduced here.",
    )
