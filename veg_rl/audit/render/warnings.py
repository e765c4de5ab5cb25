"""Warnings about anything that could make a run's figures misleading."""

from collections import Counter
from collections.abc import Iterator

from veg_rl.agent.calls import find_calls
from veg_rl.audit.figures.schema import FailedItems, Summary
from veg_rl.audit.render.tables import COUNT, GAP, POINTS, RATE, SHORT_NAMES, counted
from veg_rl.audit.store.folder import Run

_FEW_CLUSTERS = 30
_QUOTED = 160  # characters
_MANY = 0.1  # a share of rollouts or calls that is too large to pass over


def with_warnings(run: Run, summary: Summary) -> Summary:
    warnings = [
        *bias_warning(summary),
        *(flaw.why for flaw in summary.flaws if flaw.kind != "failures"),  # the first warning tells of those
        *_about_items(run, summary),
        *_about_free_text(run),
        *_about_rollouts(run, summary),
        *_about_tools(run, summary),
        *_about_the_dialect(run),
        *_about_readings(summary),
    ]
    return summary.model_copy(update={"warnings": warnings})


def bias_warning(summary: Summary) -> list[str]:
    if not (failures := summary.failures) or not failures.differences:
        return []
    return [
        f"The figures may be biased, because the {counted(failures.count, 'item')} that failed "
        f"{_verb(failures.count, 'differs', 'differ')} from the rest: {'; '.join(failures.differences)}. "
        + _ranges(summary, failures)
    ]


def _ranges(summary: Summary, failures: FailedItems) -> str:
    named = {
        "arms.tool.acc": ("accuracy with the tool", RATE, "%"),
        "arms.direct.acc": ("accuracy without it", RATE, "%"),
        "policy.ate": ("the policy ATE", POINTS, " points"),
        **{f"trajectory.{arm}.ate": (f"the {arm} ATE", POINTS, " points") for arm in summary.arms},
        "mean_calls": ("calls an item", COUNT, ""),
        "step.mean_veg": ("mean VEG", GAP, ""),
        **{f"groups.{name}.share": (label, RATE, "%") for name, label in SHORT_NAMES.items()},
    }
    ranges = [
        f"{label} {style(ends[0])} to {style(ends[1])}{unit}"
        for key, (label, style, unit) in named.items()
        if (ends := failures.ranges.get(key))
    ]
    return f"With the failed items, the figures could be anywhere in these ranges: {', '.join(ranges)}."


def _about_items(run: Run, summary: Summary) -> Iterator[str]:
    planned, images, clusters = run.manifest.planned, summary.images, summary.clusters or summary.images
    if run.failures:
        first = run.failures[0]
        yield (
            f"{_of(len(run.failures), planned, 'item', 'failed and is', 'failed and are')} left out; the "
            f"same command tries failed items again. The first is {first.sample.id}: {first.error}"
        )
    if summary.failures and not summary.failures.differences:
        yield _ranges(summary, summary.failures)
    if run.manifest.items.crops_assumed:
        yield (
            "No result in the recordings shows an image, so each call is taken to have returned its crop, "
            "unless its result reads like an error."
        )
    if clusters < _FEW_CLUSTERS:
        what = "images" if clusters == images else "clusters"
        yield f"Intervals over fewer than {_FEW_CLUSTERS} {what} are rough; this run has {clusters}."


def _about_free_text(run: Run) -> Iterator[str]:
    if unjudged := sum(bool(record.arms) for record in run.failures):
        yield (
            f"The judge failed on {counted(unjudged, 'item')}. Only answers that no rule accepts go to it, "
            "so accuracy without them is likely too high. The same command asks it again, and repeats no "
            "rollout."
        )
    written = [record for record in run.records if record.sample.free_text]
    unmatched = sum(bool(r.arms["tool"].trajectory.answer) and not r.correct("tool") for r in written)
    if unmatched and not run.manifest.judge:
        yield (
            f"{_of(unmatched, len(written), 'free-text answer', 'is', 'are')} not the gold answer's words, "
            "and so counted as wrong. A judge (--judge-url) would accept those that mean the same."
        )


def _about_the_dialect(run: Run) -> Iterator[str]:
    if run.manifest.dialect_guessed:
        yield (
            f"This model's dialect is not known, so `{run.manifest.dialect.name}` is a guess. If the model "
            "was trained to call a tool in another way, the figures do not describe it; give --dialect."
        )


def _about_readings(summary: Summary) -> Iterator[str]:
    if summary.step_skipped:
        yield f"The step level did not run: {summary.step_skipped}."
    if not summary.guards:
        return
    readout = summary.guards.readout
    if readout.missing:
        yield (
            f"{_of(readout.missing, readout.readings, 'reading', 'is', 'are')} missing: the server listed "
            "no letter, or cannot score free text. Their calls have no VEG."
        )
    if readout.bounded:
        yield (
            f"In {readout.bounded} of {counted(readout.readings, 'reading')} the server did not list every "
            "letter. An upper bound stands in for each unlisted score."
        )
    if unlocated := summary.arms["tool"].unlocated_calls:
        yield (
            f"The region behind {unlocated} of the programs' outputs is unknown. Their random crops have "
            "the output's size, and may overlap the real region."
        )


def _about_rollouts(run: Run, summary: Summary) -> Iterator[str]:
    n, arms = summary.n, summary.arms
    for ending, what in (("no_answer", "gave no parsable answer"), ("token_limit", "ran out of tokens")):
        counts = {name: arm.endings[ending] for name, arm in arms.items()}
        if many := [f"{count} of {n} in {name}" for name, count in counts.items() if count > _MANY * n]:
            yield f"Many rollouts {what}, and count as wrong: {', '.join(many)}."
    calls, malformed = round(n * summary.mean_calls.measured), arms["tool"].malformed_calls
    if malformed > _MANY * calls:
        some = _of(malformed, calls, "call", "was", "were")
        yield f"{some} malformed. Check that the dialect is the model's. {_one_malformed(run)}"
    for name, arm in (summary.trajectory or {}).items():
        if arm.forced_unparsed > _MANY * (limited := arms[name].endings["call_limit"]):
            yield (
                f"{arm.forced_unparsed} of {counted(limited, 'forced answer')} in {name} "
                f"{_verb(arm.forced_unparsed, 'was', 'were')} unparsable, and so counted as wrong. "
                "The model, or a server, may be ignoring the answer prefix."
            )
    if moved := (summary.trajectory or {}).get("random_crop"):
        calls = round(n * arms["random_crop"].mean_calls.measured) - arms["random_crop"].passed_through_calls
        if moved.barely_changed_calls > _MANY * calls:
            frames = " or left no other frame" if run.manifest.dialect.video else ""
            yield (
                f"{_of(moved.barely_changed_calls, calls, 'crop', 'was', 'were')} too large to move{frames}, "
                "so the random crop shows over half of the real one and understates the effect."
            )


def _about_tools(run: Run, summary: Summary) -> Iterator[str]:
    if counts := [f"{arm.tool_errors} in {name}" for name, arm in summary.arms.items() if arm.tool_errors]:
        item, call = next(
            (record.sample.id, call)
            for name in summary.arms
            for record in run.records
            for call in record.arms[name].trajectory.calls
            if call.tool_failed
        )
        yield (
            f"A tool failed on well-formed calls: {', '.join(counts)}. The model got an error in place of a "
            f"result, and such calls have no VEG. In item {item} it was told: {_quoted(str(call.error))}."
        )
    if any(arm.passed_through_calls for arm in summary.arms.values()):
        calls = round(summary.n * summary.mean_calls.measured)
        yield (
            f"{summary.arms['tool'].passed_through_calls} of {counted(calls, 'call')} went to tools that "
            "take no region. Such calls have no VEG, so they never make a rollout Calibrated."
            + " The trajectory level leaves their results unchanged."
            * bool(summary.trajectory)
        )
    for step in summary.step_levels:
        for name, tool in step.by_tool.items():
            if tool.unmatched > _MANY * tool.calls:
                kind = " in free-text items" * (step.reading == "likelihood")
                yield (
                    f"{tool.unmatched} of {counted(tool.calls, 'call')} of {name}{kind} "
                    f"{_verb(tool.unmatched, 'has', 'have')} no VEG, because on other "
                    "regions it failed or returned no text of similar length. Mean VEG leaves them out."
                )


def _one_malformed(run: Run) -> str:
    """Quote the first malformed call that has the most common error."""
    found = [
        (record.sample.id, trajectory, index, call)
        for record in run.records
        for trajectory in [record.arms["tool"].trajectory]
        for index, call in enumerate(trajectory.calls)
        if call.malformed
    ]
    ((fault, _),) = Counter(call.error for *_, call in found).most_common(1)
    item, trajectory, index, call = next(each for each in found if each[-1].error == fault)
    dialect, syntax = run.manifest.dialect, run.manifest.dialect.call
    place = index - trajectory.turn_starts[call.turn]
    attempts = find_calls(dialect, trajectory.turns[call.turn].text)[place:]
    text = syntax.open + "".join("".join(attempts[:1]).partition(syntax.close)[:2])
    told = str(fault)[-_QUOTED:].strip().rstrip(".")
    return f"In item {item} it wrote {_quoted(text)}, and was told: {told}."


def _of(count: int, total: int, noun: str, singular: str, plural: str) -> str:
    """As in "1 of 9 calls was" and "2 of 9 calls were"."""
    return f"{count} of {counted(total, noun)} {_verb(count, singular, plural)}"


def _verb(count: int, singular: str, plural: str) -> str:
    return singular if count == 1 else plural


def _quoted(text: str) -> str:
    return repr(text[:_QUOTED] + "..." * (len(text) > _QUOTED))
