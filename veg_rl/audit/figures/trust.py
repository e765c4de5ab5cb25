"""What makes a run unsound. Every reader of a run refuses these flaws, or repeats them."""

from collections.abc import Iterator
from statistics import fmean

from veg_rl.audit.figures.readout import Readout
from veg_rl.audit.figures.schema import FailedItems, Flaw, Summary
from veg_rl.audit.figures.stats import Estimate, share
from veg_rl.audit.store.folder import Run
from veg_rl.data.shuffling import usual_letter

_ENOUGH = 10  # items or crops; with fewer, any of these can be chance
_ARMS_APART = 0.01  # the arms' failure counts may differ by this share of the items, and so move an ATE
_LEVEL = 0.05
_MAX_VEG = 2
_Range = tuple[float, float]


def flaws_of(run: Run) -> list[Flaw]:
    """They follow from the records alone, so a run from any release has them."""
    if not run.records:
        return []
    biased = "; ".join(_how_failures_differ(run))
    found = {
        "failures": [f"The items that failed differ from the rest ({biased})."] * bool(biased),
        "unfinished": _unfinished(run),
        "one_letter": _one_letter(run),
        "chance": _at_chance(run),
        "pixels_ignored": pixels_ignored(run),
        "readout": readout_of(run).problems,
    }
    return [Flaw.model_validate({"kind": kind, "why": why}) for kind, own in found.items() for why in own]


def readout_of(run: Run) -> Readout:
    manifest = run.manifest
    diagnoses = [record.diagnosis(manifest.settings.thresholds) for record in run.records if manifest.probed]
    return Readout.of(diagnoses, manifest.dialect.decoding.temperature)


def _unfinished(run: Run) -> Iterator[str]:
    if shard := run.manifest.shard:
        yield f"This is only shard {shard.index}/{shard.count}; `veg-rl merge` puts the shards together."
    planned = run.manifest.planned
    if (missing := planned - len(run.records) - len(run.failures)) > 0:
        verb = "has" if missing == 1 else "have"
        yield f"The run is unfinished: {missing} of {planned} items {verb} no record yet."


def _one_letter(run: Run) -> Iterator[str]:
    if usual := usual_letter([record.sample for record in run.records]):
        yield (
            "The gold answer is {} in {} of {} items, so a liking for that letter passes for accuracy and "
            "saturation. Shuffle the options with --shuffle-options."
        ).format(*usual)


def _at_chance(run: Run) -> Iterator[str]:
    counts = [len(record.sample.question.options) for record in run.records]
    chance = fmean(1 / count if count else 0 for count in counts)
    arms = (share((r.cluster, r.correct(arm)) for r in run.records) for arm in run.records[0].arms)
    if len(counts) >= _ENOUGH and max(acc.ci[0] if acc.ci else acc.measured for acc in arms) <= chance:
        yield (
            f"In no arm is accuracy clearly better than chance ({chance:.0%}), so the figures say little "
            "about how this model uses its tool. Check the dialect and the gold answers, or try easier items."
        )


def pixels_ignored(run: Run) -> Iterator[str]:
    """Even a model that ignores its crops scores other pixels a bit differently.

    A function may return the same for two regions, so only results with other pixels count.
    """
    same = [
        swap.reading == evidence.readings[index + 1]
        for record in run.records
        if (evidence := record.arms["tool"].evidence)
        for index, swaps in enumerate(evidence.counterfactuals)
        if (call := record.arms["tool"].trajectory.calls[index]).shown
        for swap in swaps
        if swap.reading and (swap.returned or swap.views) != call.shown
    ]
    if len(same) >= _ENOUGH and all(same):
        yield (
            f"All {len(same)} random crops got the very same scores as the real ones, so the scores seem to "
            "ignore the pixels. Every VEG is then 0, and Mode 1 says nothing about the model. "
            "`veg-rl check` tests the set-up."
        )


def failed_items(run: Run, summary: Summary) -> FailedItems | None:
    """How the failed items differ from the rest, and the range of each headline figure had they finished."""
    if not run.failures:
        return None
    n, failed, limit = len(run.records), len(run.failures), run.manifest.dialect.limits.max_calls

    def between(own: Estimate, low: int, high: int, known: int = n, unknown: int = failed) -> _Range:
        least, most = ((known * own.measured + unknown * end) / (known + unknown) for end in (low, high))
        return least, most

    ranges = {f"arms.{name}.acc": between(arm.acc, 0, 1) for name, arm in summary.arms.items()}
    if summary.policy:
        ranges["policy.ate"] = between(summary.policy.ate, -1, 1)
    for name, arm in (summary.trajectory or {}).items():
        ranges[f"trajectory.{name}.ate"] = between(arm.ate, -1, 1)
    ranges["mean_calls"] = between(summary.mean_calls, 0, limit)
    for step, key in zip(summary.step_levels, ("step", "step_free_text"), strict=False):
        unknown = limit * sum(r.sample.free_text == (step.reading == "likelihood") for r in run.failures)
        if step.scored:
            ranges[f"{key}.mean_veg"] = between(step.mean_veg, -_MAX_VEG, _MAX_VEG, step.scored, unknown)
    for name, group in (summary.groups or {}).items():
        ranges[f"groups.{name}.share"] = between(group.share, 0, 1)
    return FailedItems(count=failed, differences=list(_how_failures_differ(run)), ranges=ranges)


def _how_failures_differ(run: Run) -> Iterator[str]:
    """Each measured difference between the failed items and the rest. Error texts are not used."""
    if not (run.failures and run.records):
        return
    counts = {arm: sum(arm in r.failed_arms for r in run.failures) for arm in run.records[0].arms}
    least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[most] - counts[least] > max(1, _ARMS_APART * (len(run.records) + len(run.failures))):
        yield f"{counts[most]} failed in the {most} arm, and {counts[least]} in the {least} arm"

    # A rollout that failed before its first call says nothing of how many it would have made.
    known = [r for r in run.failures if r.calls_made or "tool" not in r.failed_arms]
    if failed := [r.calls_made for r in known if r.calls_made is not None]:
        from scipy.stats import mannwhitneyu

        rest = [len(record.arms["tool"].trajectory.calls) for record in run.records]
        if len({*failed, *rest}) > 1 and mannwhitneyu(failed, rest, method="asymptotic").pvalue < _LEVEL:
            yield f"they had made {fmean(failed):.1f} calls on average, and the rest made {fmean(rest):.1f}"
    if unjudged := sum(bool(record.arms) for record in run.failures):
        yield f"{unjudged} failed at the judge, which sees only the answers that no rule accepts"
