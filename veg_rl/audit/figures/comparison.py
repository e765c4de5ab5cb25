"""Before and after: did the model's use of its tool improve, or did only the measure move?"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from statistics import NormalDist, fmean
from typing import Any, TypeVar, get_args

from veg_rl.audit.figures.schema import CategoryChange, Change, Check, Comparison
from veg_rl.audit.figures.stats import Estimate, Mean, Z, change_of_mean, difference, mean
from veg_rl.audit.figures.trust import flaws_of, readout_of
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.audit.store.folder import FORMAT_VERSION, Run
from veg_rl.data.items import content_of
from veg_rl.errors import InputError
from veg_rl.nouns import Group, Sample
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import Control, Corruption

_POWER = NormalDist().inv_cdf(0.8)
_MODES = (Group.MODE1, Group.MODE2)

T = TypeVar("T", Diagnosis, Record)
_Pairs = Sequence[tuple[Diagnosis, Diagnosis]]


def paired(before: Run, after: Run) -> list[tuple[Record, Record]]:
    """The records of the items that both runs have finished.

    With several seeds an item has several pairs, in which each of its records weighs the same. They lie in
    one cluster, so the intervals count both the items and the seeds.
    """
    earlier, later = (_by_item(run, pooled=before.seeds + after.seeds > 2) for run in (before, after))
    count = math.lcm(before.seeds, after.seeds)
    pairs = [
        pair
        for key, own in earlier.items()
        if key in later
        for pair in islice(zip(cycle(own), cycle(later[key])), count)
    ]
    if not pairs:
        raise InputError(f"{before.folder} and {after.folder} have no finished item in common")
    return pairs


def _by_item(run: Run, *, pooled: bool) -> dict[object, list[Record]]:
    """Those that every seed has finished. Each seed may have shuffled the options in its own way."""
    found: dict[object, list[Record]] = defaultdict(list)
    for record in run.records:
        sample = record.sample
        found[(sample.id, content_of(sample)) if pooled else _content(sample)].append(record)
    return {key: own for key, own in found.items() if len(own) == run.seeds}


def items_in(pairs: Sequence[tuple[T, T]]) -> int:
    return len({old.sample.id for old, _ in pairs})


def compared(
    runs: Mapping[str, Run],
    records: Sequence[tuple[Record, Record]],
    accuracy_margin: float,
    warnings: Sequence[str] = (),
) -> Comparison:
    """Compare two runs, by name, on these of their `records`, under the thresholds of the first.

    The caller's `warnings` join the result's.
    """
    before, after = runs.values()
    thresholds = before.manifest.settings.thresholds
    pairs = [(old.diagnosis(thresholds), new.diagnosis(thresholds)) for old, new in records]
    scales = {
        kind: _confidence_scale([pair for pair in pairs if pair[0].sample.free_text == kind])
        for kind in {old.sample.free_text for old, _ in pairs}
    }
    matched = [
        (old, record.diagnosis(thresholds, scale))
        for (old, _), (_, record) in zip(pairs, records, strict=True)
        if all(scales.values()) and (scale := scales[old.sample.free_text])
    ]
    accuracy = _change(pairs, lambda d: d.correct)
    net = _change(pairs, lambda d: d.calibrated_net, partial(difference, bound=2))
    checks = {
        "calibrated": _moved(_change(pairs, _in(Group.CALIBRATED)), +1),
        "modes": _moved(_change(pairs, _in(*_MODES)), -1),
        "calibrated_matched": _moved(_change(matched, _in(Group.CALIBRATED)), +1),
        "modes_matched": _moved(_change(matched, _in(*_MODES)), -1),
        "calibrated_net": _moved(net, +1),
        "modes_or_unscored": _moved(_change(pairs, _in(*_MODES, Group.UNSCORED)), -1),
        "accuracy": accuracy_held(accuracy, accuracy_margin),
    }
    flaws = [(side, run, flaw) for side, run in runs.items() for flaw in flaws_of(run)]
    kinds = {flaw.kind for *_, flaw in flaws}
    # A starter may well be at chance. If the trained model is too, its groups show nothing.
    withheld = [f"{side}: {flaw.why}" for side, run, flaw in flaws if flaw.kind != "chance" or run is after]
    # With one cluster there is no interval, and so no evidence either way.
    decidable = not withheld and accuracy.change.ci is not None
    results = {check.result for check in checks.values()} if decidable else {"unclear"}
    passed = results == {"pass"}
    seed = seed_for(before.manifest.settings.seed, "bootstrap")
    overall = _behaviour(pairs, seed)
    categories = sorted({old.sample.category for old, _ in pairs if old.sample.category})
    shared = records[0][0].arms.keys() & records[0][1].arms.keys()
    corruptions, controls = ([arm for arm in get_args(of) if arm in shared] for of in (Corruption, Control))
    direct = [(old, new) for old, new in records if "direct" in old.arms.keys() & new.arms.keys()]
    moves = Counter((old.group, new.group) for old, new in pairs)
    optional: dict[str, Any] = {
        "seeds": (before.seeds, after.seeds) * (before.seeds + after.seeds > 2),
        "controls": {arm: _change(records, partial(Record.correct, arm=arm)) for arm in controls},
        "score": any(old.sample.metric for old, _ in records) and _change(records, lambda r: r.score("tool")),
    }
    return Comparison(
        **{name: value for name, value in optional.items() if value},
        format_version=FORMAT_VERSION,
        verdict="not_improved" if "fail" in results else "improved" if passed else "inconclusive",
        before=str(before.folder),
        after=str(after.folder),
        n=items_in(pairs),
        thresholds=thresholds,
        accuracy_margin=accuracy_margin,
        checks=checks,
        readout_ok=not kinds & {"readout", "pixels_ignored"},
        readouts=(readout_of(before), readout_of(after)),
        failures_ok="failures" not in kinds,
        withheld=withheld,
        confidence_scale=scales.get(False),
        confidence_scale_free_text=scales.get(True),
        smallest_detectable_change=_detectable(checks["calibrated"].change, checks["modes"].change),
        groups=overall.groups,
        movement={old.value: {new.value: moves[old, new] for new in Group} for old in Group},
        calls=overall.calls,
        wasted_calls=_change(pairs, lambda d: d.wasted, partial(mean, seed=seed)),
        accuracy_direct=_change(direct, lambda r: r.correct("direct")) if direct else None,
        policy_ate=_change(direct, lambda r: r.tool_gain or 0, partial(difference, bound=2))
        if direct
        else None,
        trajectory_ate={arm: _ate_change(records, arm) for arm in corruptions},
        mean_veg=overall.mean_veg,
        categories={
            name: _behaviour([pair for pair in pairs if pair[0].sample.category == name], seed)
            for name in categories
        },
        warnings=[*(f"{side}: {flaw.why}" for side, _, flaw in flaws), *warnings],
    )


def _behaviour(pairs: _Pairs, seed: int) -> CategoryChange:
    readings = sorted({old.reading for old, _ in pairs})
    return CategoryChange(
        n=items_in(pairs),
        accuracy=_change(pairs, lambda d: d.correct),
        calls=_change(pairs, lambda d: len(d.steps), partial(mean, seed=seed)),
        mean_veg={name: _veg_change([p for p in pairs if p[0].reading == name], seed) for name in readings},
        groups={group.value: _change(pairs, _in(group)) for group in Group},
    )


def _veg_change(pairs: _Pairs, seed: int) -> Change:
    """The runs make different calls, so their items are paired, and their calls are not."""
    before, after = (
        [(pair[0].sample.unit, s.veg) for pair in pairs for s in pair[side].steps if s.veg is not None]
        for side in (0, 1)
    )
    old, new = (fmean(veg for _, veg in calls) if calls else None for calls in (before, after))
    return Change(before=old, after=new, change=change_of_mean(before, after, seed))


def _ate_change(records: Sequence[tuple[Record, Record]], arm: str) -> Change:
    return _change(records, lambda r: r.correct(arm) - r.correct("tool"), partial(difference, bound=2))


def _content(sample: Sample) -> tuple[object, ...]:
    """The key that pairs items. An id alone could pair two different questions."""
    question = sample.question
    images = tuple(photo.digest for photo in question.photos)
    return sample.id, images, question.video, question.text, question.options, sample.answer


def _confidence_scale(pairs: _Pairs) -> float | None:
    """The factor on AFTER's logits that gives it BEFORE's mean top-two margin at point 0."""
    priors = [(old.evidence.readings[0], new.evidence.readings[0]) for old, new in pairs]
    if not (margins := [(old.margin, new.margin) for old, new in priors if old and new]):
        return None
    before, after = map(fmean, zip(*margins, strict=True))
    if before == after:
        return 1.0
    return before / after if before and after else None


def _in(*groups: Group) -> Callable[[Diagnosis], float]:
    return lambda diagnosis: diagnosis.group in groups


def _change(
    pairs: Sequence[tuple[T, T]], measure: Callable[[T], float], estimate: Mean = difference
) -> Change:
    rows = [(old.sample.unit, measure(old), measure(new)) for old, new in pairs]
    return Change(
        before=fmean(old for _, old, _ in rows) if rows else None,
        after=fmean(new for _, _, new in rows) if rows else None,
        change=estimate((cluster, new - old) for cluster, old, new in rows),
    )


def _moved(moved: Change, direction: int) -> Check:
    """`pass` if the interval shows the move, `fail` if not even the estimate does, else `unclear`."""
    if moved.change.value is not None and direction * moved.change.value <= 1e-12:
        return Check(**dict(moved), result="fail")
    return Check(**dict(moved), result="pass" if moved.change.direction == direction else "unclear")


def accuracy_held(accuracy: Change, margin: float) -> Check:
    """`pass` if the interval rules out a loss beyond the margin. `fail` if the estimate is such a loss, and
    the interval shows a loss."""
    change = accuracy.change
    if change.ci and change.ci[0] >= -margin:
        return Check(**dict(accuracy), result="pass")
    lost = change.direction < 0 and round(change.measured + margin, 9) < 0
    return Check(**dict(accuracy), result="fail" if lost else "unclear")


def _detectable(*changes: Estimate) -> float | None:
    """The smallest change of a share that these items would detect with 80% power."""
    widths = [change.ci[1] - change.ci[0] for change in changes if change.ci]
    return max(widths) / (2 * Z) * (Z + _POWER) if len(widths) == len(changes) else None
