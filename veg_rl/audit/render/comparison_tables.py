"""A comparison as tables and sentences: of two runs, and of many against the first."""

from collections.abc import Mapping
from typing import Any

from veg_rl.audit.figures.readout import MIN_AGREEMENT, MIN_IN_REACH, MIN_MASS
from veg_rl.audit.figures.schema import Change, Comparison, ManyRuns
from veg_rl.audit.figures.stats import MISSING, Estimate
from veg_rl.audit.render import category_tables
from veg_rl.audit.render.named_figures import (
    CHECK_NAMES,
    FIGURES,
    OVERALL,
    READOUT_CHECK,
    In,
    differences,
    levels,
    shown_in,
    worth_showing,
)
from veg_rl.audit.render.tables import (
    CHANGE,
    COUNT,
    GAP,
    GROUP_NAMES,
    POINTS,
    RATE,
    SHORT_NAMES,
    Cell,
    Style,
    Table,
    blocks,
    counted,
    paragraphs,
    percent,
)

_ABREAST = 4  # more runs than this do not fit across a terminal


def comparison_tables(comparison: Comparison) -> list[Table]:
    def row(name: str, moved: Change, level: Style = RATE, step: Style = POINTS) -> list[Cell]:
        return [name, level(moved.before), level(moved.after), step(moved.change)]

    behaviour = [row(f"{GROUP_NAMES[name]}, %", change) for name, change in comparison.groups.items()]
    behaviour.append(row("Calls an item", comparison.calls, COUNT, CHANGE))
    behaviour.append(row("Wasted calls an item", comparison.wasted_calls, COUNT, CHANGE))
    behaviour += (row(FIGURES[reading].name, veg, GAP, GAP) for reading, veg in comparison.mean_veg.items())
    if comparison.accuracy_direct and comparison.policy_ate:
        behaviour.append(row("Accuracy with no tool, %", comparison.accuracy_direct))
        behaviour.append(row("What the tool adds, points", comparison.policy_ate, POINTS))
    checks = [[*row(CHECK_NAMES[name], check), check.result] for name, check in comparison.checks.items()]
    behaviour += (row(FIGURES[arm].heading, own) for arm, own in comparison.controls.items())
    behaviour += [row(FIGURES["score"].heading, comparison.score)] if comparison.score else []
    *figures, rule = _readout(comparison)
    checks.append([READOUT_CHECK, *figures, "", "pass" if comparison.readout_ok else "fail"])
    header = ["", "Before", "After", "Change [95% interval]"]
    in_points = "A change of a rate is in points."
    return [
        *category_tables.of_two_runs(comparison.categories),
        Table(
            f"Behaviour on {counted(comparison.n, 'item')}", header, behaviour, in_points, stem="behaviour"
        ),
        Table("Checks, in %", [*header, "Result"], checks, rule, stem="checks"),
    ]


def _readout(comparison: Comparison) -> tuple[Cell, Cell, str]:
    """Each run's figure in the check of the readings, and what it must reach."""
    if not (readouts := comparison.readouts):
        return "", "", ""
    before, after = readouts
    if before.expected_agreement and after.expected_agreement:
        least = dict.fromkeys(percent(MIN_AGREEMENT * (own.expected_agreement or 0)) for own in readouts)
        masses = " and ".join(percent(own.mass) for own in readouts)
        rule = (
            "The last row is how often the last reading's likeliest option is the model's answer. It must "
            f"reach {' and '.join(least)}. The probability on the options' letters is {masses}, and must "
            f"reach {percent(MIN_MASS)}."
        )
        return RATE(before.agreement), RATE(after.agreement), rule
    rule = (
        "The last row is the share of free-text items whose gold text gets likely enough for a VEG to count. "
        f"It must reach {percent(MIN_IN_REACH)}, and is not checked with fewer than ten items."
    )
    return RATE(before.text_in_reach), RATE(after.text_in_reach), rule


def format_comparison(comparison: Mapping[str, Any]) -> str:
    if "runs" in comparison:
        return format_many(ManyRuns.model_validate(comparison))
    typed = Comparison.model_validate(comparison)
    withheld = ["The warnings above allow no verdict."] * bool(typed.withheld)
    verdict = paragraphs([*attribution(typed), conclusion(typed), *withheld, f"Verdict: {typed.verdict}"])
    return blocks(*comparison_tables(typed), paragraphs(typed.warnings, "Warning: "), verdict)


def attribution(comparison: Comparison) -> list[str]:
    """Training may improve the model in general, and that part of a gain is not due to the tool."""
    if not (comparison.accuracy_direct and comparison.policy_ate):
        return []
    whole, direct = comparison.checks["accuracy"].change, comparison.accuracy_direct.change
    return [
        f"Accuracy changed by {POINTS(whole.value)} points. Of that, {POINTS(direct)} also appears with no "
        f"tool, and {POINTS(comparison.policy_ate.change)} only with it."
    ]


def conclusion(comparison: Comparison) -> str:
    if (detectable := comparison.smallest_detectable_change) is None:
        return "With one image or cluster there are no intervals, so no change could be detected."
    margin, (before, after) = 100 * comparison.accuracy_margin, comparison.seeds
    pooled = f"Each item counts as its mean over {counted(before, 'seed')} before and {after} after. "
    return pooled * (before + after > 2) + (
        f"These items can detect a change of about {RATE(detectable)} points in a group's share. The "
        f"accuracy check passes if its interval rules out a loss of more than {counted(margin, 'point')}."
    )


def verdict_in_words(comparison: Comparison) -> str:
    checks, verdict = comparison.checks, comparison.verdict.replace("_", " ").capitalize()
    calibrated, accuracy = (
        f"from {percent(checks[name].before)} to {percent(checks[name].after)}"
        for name in ("calibrated", "accuracy")
    )
    sentence = f"{verdict}: the Calibrated share went {calibrated}, and accuracy {accuracy}."
    if not comparison.failures_ok:
        return f"{sentence} Failed items may bias both figures."
    if not comparison.readout_ok:
        return f"{sentence} The readings do not predict the model's answers, so the groups cannot be trusted."
    if comparison.withheld:
        return f"{sentence} No verdict is given. {comparison.withheld[0]}"
    failed, unclear = (
        [name for name in checks if checks[name].result == kind] for kind in ("fail", "unclear")
    )
    if len(unmet := failed + unclear) == 1:
        return f'{sentence} The check "{CHECK_NAMES[unmet[0]]}" did not pass.'
    counts = [f"{len(own)} {did}" for own, did in ((failed, "failed"), (unclear, "stayed unclear")) if own]
    return sentence + f" Of {len(checks)} checks, {' and '.join(counts)}." * bool(unmet)


def many_tables(many: ManyRuns) -> list[Table]:
    return [_comparison(many), _runs(many), _changes(many), _checks(many), *_categories(many)]


def format_many(many: ManyRuns) -> str:
    narrow = len(many.runs) <= _ABREAST
    tables = (
        [*_categories(many), _comparison(many), _checks(many)] if narrow else [_runs(many), _changes(many)]
    )
    scope = (
        f"{counted(many.n, 'item')}. Each change is against {many.runs[0].name}, paired by item. A change "
        "of a rate is in points. Brackets are 95% intervals, with no correction for how many there are."
    )
    warned = ", ".join(run.name for run in many.runs if run.summary.warnings)
    own = [f"`veg-rl report` has further warnings about {warned}."] if warned else []
    return blocks(*tables, paragraphs([scope]), paragraphs([*many.warnings, *own], "Warning: "))


def _categories(many: ManyRuns) -> list[Table]:
    return category_tables.of_many_runs(many.runs)


def _comparison(many: ManyRuns) -> Table:
    """A column for each run. Under each figure is its change."""
    own: list[Mapping[str, Estimate]] = [levels(run.summary) for run in many.runs]
    moved = [differences(comparison) for comparison in many.against_first.values()]
    rows: list[list[Cell]] = []
    for key in worth_showing(tuple(shown_in(In.RUNS)), own):
        named = FIGURES[key]
        rows.append([named.heading, *(named.level(each.get(key)) for each in own)])
        rows.append([named.change_heading, "", *(named.change(each.get(key)) for each in moved)])
    return Table("Comparison", ["", *(run.name for run in many.runs)], rows)


def _runs(many: ManyRuns) -> Table:
    """A row for each run, without the intervals, so that any number of runs fits a page."""
    own: list[Mapping[str, Estimate]] = [levels(run.summary) for run in many.runs]
    keys = worth_showing((*OVERALL, *SHORT_NAMES), own)
    rows: list[list[Cell]] = [
        [run.name, *(FIGURES[key].level(figures.get(key, MISSING).value) for key in keys)]
        for run, figures in zip(many.runs, own, strict=True)
    ]
    return Table("Runs", ["", *(FIGURES[key].heading for key in keys)], rows)


def _changes(many: ManyRuns) -> Table:
    moved = {name: differences(comparison) for name, comparison in many.against_first.items()}
    keys = worth_showing(("accuracy", "calls", "calibrated"), list(moved.values()))
    rows: list[list[Cell]] = [
        [name, *(FIGURES[key].change(moved[name][key]) for key in keys), _verdict(comparison)]
        for name, comparison in many.against_first.items()
    ]
    return Table("Changes", ["", *(FIGURES[key].change_heading for key in keys), "Verdict"], rows)


def _checks(many: ManyRuns) -> Table:
    pairs = many.against_first.values()
    rows = [[label, *(pair.checks[name].result for pair in pairs)] for name, label in CHECK_NAMES.items()]
    rows.append([READOUT_CHECK, *("pass" if pair.readout_ok else "fail" for pair in pairs)])
    return Table("Verdicts", ["", *many.against_first], [*rows, ["Verdict", *map(_verdict, pairs)]])


def _verdict(comparison: Comparison) -> str:
    return comparison.verdict.replace("_", " ")
