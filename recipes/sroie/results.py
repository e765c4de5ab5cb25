"""The starter and every arm in one table, from the folders that the stages left."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from veg_rl.agent.dialect import Dialect
from veg_rl.audit import Thresholds, format_comparison, format_summary, format_survey
from veg_rl.audit.figures.looking import adaptiveness, against_fixed
from veg_rl.audit.figures.stats import Estimate, difference
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.render.tables import COUNT, POINTS, RATE, Cell, Table, blocks
from veg_rl.audit.store.folder import Run
from veg_rl.files import read_json
from veg_rl.rewards.common.progress import TIMES
from veg_rl.study.figures import BySeed, over_seeds, paired

RECIPE, LESSONS = "recipe", "after-lessons"
_Value = Callable[[Record], float]


def _right(record: Record) -> float:
    return record.correct("tool")


def _calls(record: Record) -> float:
    return len(record.arms["tool"].trajectory.calls)


def _needless(record: Record) -> float:
    """Whether it called though it was already sure of the right answer."""
    return any(step.saturated for step in record.diagnosis(Thresholds()).steps)


def format_results(out: Path, arms: Mapping[str, Sequence[Path]]) -> str:
    """`arms` has the folders of each arm's finished runs."""
    starter = Run.open(out / "before")
    audits = {"starter": [starter]} | {
        name: [Run.open(f / "after") for f in own] for name, own in arms.items()
    }
    if lessons := [Run.open(folder / LESSONS) for folder in arms[RECIPE] if (folder / LESSONS).exists()]:
        audits[LESSONS] = lessons
    summary = read_json(out / "before" / "summary.json")
    where = "on {n} items of {clusters} shops".format(**summary)
    return blocks(
        f"The starter. {format_summary(summary, tables=False)}",
        f"Its training items. {format_survey(read_json(out / 'survey' / 'summary.json'), tables=False)}",
        _levels(f"Means over seeds, {where}", audits, arms),
        len(arms) > 1 and _differences(audits),
        _by_kind(audits[RECIPE], starter.manifest.dialect),
        f"The recipe's first seed.\n{format_comparison(read_json(out / 'compare.json'))}",
    )


def _levels(title: str, audits: Mapping[str, Sequence[Run]], arms: Mapping[str, Sequence[Path]]) -> Table:
    def row(name: str, runs: Sequence[Run]) -> list[Cell]:
        folders, records = arms.get(name, ()), [record for run in runs for record in run.records]
        minutes = [_cpu_minutes(folder, "survey", "lessons", "grpo") for folder in folders]
        if name == LESSONS:
            minutes = [_cpu_minutes(folder, "survey", "lessons") for folder in arms[RECIPE]]
        aim, when = against_fixed(records, runs[0].manifest.dialect), adaptiveness(records)
        return [
            name,
            f"{fmean(minutes):.1f}" if minutes else "",
            " ".join(str(RATE(fmean(map(_right, run.records)))) for run in runs),
            RATE(fmean(map(_right, records))),
            COUNT(fmean(map(_calls, records))),
            RATE(fmean(map(_needless, records))),
            RATE(aim.first_crop_hits.value if aim else None),
            RATE(when.score.value if when else None),
            " ".join(read_json(folder / "compare.json")["verdict"] for folder in folders),
        ]

    header = [
        "",
        "CPU minutes",
        "Each seed",
        "Accuracy %",
        "Calls",
        "Needless %",
        "Aim %",
        "Adaptiveness",
        "Verdicts",
    ]
    return Table(title, header, [row(name, runs) for name, runs in audits.items()])


def _differences(audits: Mapping[str, Sequence[Run]]) -> Table:
    def lead(figure: _Value, runs: Sequence[Run]) -> Estimate:
        seeds = paired(_values(figure, audits[RECIPE]), _values(figure, runs))
        if len(seeds) > 1:
            return over_seeds(seeds, difference)
        return difference((shop, value) for (shop, _), value in seeds[0].items())

    rows: list[list[Cell]] = [
        [name, len(runs), *(POINTS(lead(figure, runs)) for figure in (_right, _needless))]
        for name, runs in audits.items()
        if name not in (RECIPE, "starter")
    ]
    title = "The recipe less each arm, in points, with 95% intervals over shops and seeds"
    return Table(title, ["", "Seeds", "Accuracy", "Needless calls"], rows)


def _by_kind(runs: Sequence[Run], dialect: Dialect) -> Table:
    records = [record for run in runs for record in run.records]
    names = sorted({str(record.sample.category) for record in records})
    kinds = {"all": records} | {name: [r for r in records if r.sample.category == name] for name in names}

    def row(name: str, own: Sequence[Record]) -> list[Cell]:
        aim, when = against_fixed(own, dialect), adaptiveness(own)
        hits = (
            RATE(aim.first_crop_hits.value if aim else None),
            RATE(aim.fixed_crop_hits.value if aim else None),
        )
        return [name, *hits, POINTS(aim.lead if aim else None), RATE(when.score if when else None)]

    header = ["", "Aim %", "Best fixed band %", "Lead, points", "Adaptiveness"]
    return Table("The recipe's seeds together, by question", header, [row(*kind) for kind in kinds.items()])


def _values(figure: _Value, runs: Sequence[Run]) -> BySeed:
    return {
        index: {(r.cluster, r.sample.id): figure(r) for r in run.records} for index, run in enumerate(runs)
    }


def _cpu_minutes(folder: Path, *stages: str) -> float:
    times = read_json(folder / TIMES)
    return float(sum(times[stage]["cpu_seconds"] for stage in stages) / 60)
