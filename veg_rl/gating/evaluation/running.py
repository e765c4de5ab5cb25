"""`evaluate_gate`: what a gate saves and loses on images that it has never seen."""

import json
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from tqdm import tqdm

from veg_rl.audit.figures.stats import ratio, share
from veg_rl.audit.preflight.checks import refuse_faults
from veg_rl.audit.runs.execution import GIVE_UP
from veg_rl.audit.store.workload import Workload
from veg_rl.claims import Identity, Kind, claim, holding
from veg_rl.errors import BackendError, InputError
from veg_rl.files import check_writable, validating, write_json, write_text
from veg_rl.gating.agent import GatedAgent
from veg_rl.gating.evaluation.baselines import against_threshold, replayed, sweeps
from veg_rl.gating.evaluation.pairing import Block, Pair, Pairing
from veg_rl.gating.features import KIND_NAMES, kind_of
from veg_rl.gating.fit.stops import Figures, Outcome, Sweep, paired_figures, random_stops, saved
from veg_rl.gating.fit.training import refuse_seen
from veg_rl.gating.gate import Gate
from veg_rl.metrics import Metric
from veg_rl.models.functions import Functions
from veg_rl.models.model import Model
from veg_rl.models.services import OpenServices, ServiceSettings
from veg_rl.nouns import Group, Sample
from veg_rl.protocol import Backend
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import AuditSettings, DialectChoice
from veg_rl.settings.fields import sort_keywords

FORMAT_VERSION = 1
_HEADLINE = ("calls_saved", "tokens_saved", "acc_change")
_BLOCKS = TypeAdapter(list[Block])


def _results(folder: Path) -> str | None:
    return (
        _EVALUATION.marker if _EVALUATION.stored(folder).get("blocks") else holding("evaluation.json")(folder)
    )


_EVALUATION: Kind = Kind("evaluation", "progress.json", _results)


@contextmanager
def resuming(folder: Path | None, identity: Identity) -> Iterator["Progress"]:
    """With no folder, nothing is kept."""
    with claim(folder, _EVALUATION, identity) if folder else nullcontext():
        yield Progress(folder)


class Progress:
    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / _EVALUATION.marker
        self._stored = _EVALUATION.stored(folder) if folder else {}
        with validating(self._path):
            self.blocks = _BLOCKS.validate_python(self._stored.get("blocks", []))

    @property
    def done(self) -> set[str]:
        return {pair.id for block in self.blocks for pair in block.pairs}

    @property
    def failures(self) -> dict[str, str]:
        """The last error of each item that has no result."""
        done = self.done
        return {name: why for block in self.blocks for name, why in block.errors.items() if name not in done}

    def add(self, block: Block) -> None:
        self.blocks.append(block)
        if self._path and self.done:  # a folder with no result stays free for another evaluation
            write_text(self._path, json.dumps(self._stored | {"blocks": _BLOCKS.dump_python(self.blocks)}))


def evaluate_gate(
    gate: str | Path | Gate,
    model: str | Path | Model | Backend,
    data: str | Path | Sequence[Sample],
    out: str | Path | None = None,
    *,
    image_root: str | Path | None = None,
    encoding: str | None = None,
    metric: Metric | None = None,
    limit: int | None = None,
    judge_url: str | None = None,
    judge_model: str | None = None,
    skip_check: bool = False,
    **options: Any,
) -> Figures:
    """Return the figures. The folder `out` gets them too, with each item's results and the plot.

    If it is interrupted, the same call resumes from that folder. Other keywords are those of `GatedAgent`,
    or of `AuditSettings`, such as `seed`.
    """
    if folder := None if out is None else Path(out):
        check_writable(folder)
    gate = Gate.load(gate)
    changes, *of_agent = sort_keywords(options, AuditSettings, GatedAgent, Model, DialectChoice)
    if unused := [name for name in ("look_alike", "controls") if changes.get(name)]:
        raise InputError(f"{unused[0]} is for an audit: no figure of a gate's evaluation uses it")
    work = Workload.load(data, AuditSettings.taken_from(changes), image_root, limit, None, encoding, metric)
    source = work.source or "the data"
    refuse_seen(gate, work.samples, source)
    kinds = {kind_of(sample.question) for sample in work.samples}
    if not kinds & gate.rules.keys():
        raise InputError(f"the gate has no rule for {KIND_NAMES[kinds.pop()]}, and {source} holds no others")

    tools = Functions(options.get("tools")).describe()
    with ExitStack() as opened:
        own: Any = ChainMap({"force": True}, *of_agent)  # another model is what a user may want to measure
        agent = opened.enter_context(GatedAgent(gate, model, **own))
        judge = OpenServices(ServiceSettings(judge_url=judge_url, judge_model=judge_model), None)
        services = {**agent.services, **opened.enter_context(closing(judge)).handlers}
        backend = agent.backend(work.samples[0].question)
        described = dict(backend.describe())
        identity = Identity(
            gate=f"{seed_for(gate.model_dump_json()):016x}",
            model=Identity(described),
            items=work.items.digest,
            settings=Identity.of(work.settings),
            dialect=agent.dialect.model_dump(mode="json"),
            judge=judge_model,
            tools=tools,
        )
        progress = opened.enter_context(resuming(folder, identity))
        if not skip_check:
            refuse_faults(backend, agent.dialect, work.largest)
        _work_through(Pairing(agent, backend, work.settings, services), work.samples, progress)

        # In one order, so that neither the blocks nor an interruption change a figure.
        pairs = sorted((pair for block in progress.blocks for pair in block.pairs), key=lambda pair: pair.id)
        rollouts, gated = [pair.rollout for pair in pairs], [pair.gated for pair in pairs]
        at_random, chance = random_stops(rollouts, sum(own.calls for own in gated), work.settings.seed)
        outcomes = {"gate": gated, **replayed(gate, pairs, at_random)}
        swept = {**sweeps(gate, rollouts), "random": chance}
        figures = {"format_version": FORMAT_VERSION, "model": described, "data": work.source}
        figures |= {"seed": work.settings.seed, **_figures(gate, pairs, progress, outcomes, swept)}
        figures["warnings"] = warnings = [*agent.warnings, *_warnings(gate, figures, pairs)]
        if agent.model.feature_dir:
            warnings.append("Image features were stored, so the seconds leave out the vision encoder.")
        if folder:
            _save(folder, figures, pairs, outcomes)
    return figures


def _work_through(pairing: Pairing, samples: Sequence[Sample], progress: Progress) -> None:
    done, failed_before, in_a_row = progress.done, progress.failures, 0
    with tqdm(
        total=len(samples), initial=len(done), desc="measuring the gate", unit="item", mininterval=1
    ) as bar:
        for block in pairing.blocks(samples, done):
            progress.add(block)
            bar.update(len(block.pairs) + len(block.errors))
            # An item that fails again says nothing about the server.
            in_a_row = 0 if block.pairs else in_a_row + len(block.errors.keys() - failed_before.keys())
            if in_a_row >= min(GIVE_UP, len(samples)):
                name, error = next(iter(block.errors.items()))
                raise BackendError(f"{in_a_row} items in a row failed, one as {name}: {error}")


def _figures(
    gate: Gate,
    pairs: Sequence[Pair],
    progress: Progress,
    outcomes: dict[str, list[Outcome]],
    swept: dict[str, Sweep],
) -> Figures:
    rollouts = [pair.rollout for pair in pairs]
    rules = {name: paired_figures(rollouts, own, outcomes["always_allow"]) for name, own in outcomes.items()}
    # Blocks with a failed item are not timed, because a failure takes either no time or a whole time-out.
    timed = [(str(index), block) for index, block in enumerate(progress.blocks) if not block.errors]
    for name, side in (("gate", "gated_seconds"), ("always_allow", "ungated_seconds")):
        rules[name] |= ratio((index, getattr(b, side), len(b.pairs)) for index, b in timed).named("seconds")
    return {
        "n": len(pairs),
        "images": len({rollout.photo.digest for rollout in rollouts}),
        "errors": len(progress.failures),
        "budget": gate.budget,
        **{name: value for name, value in rules["gate"].items() if name.startswith((*_HEADLINE, "rescues"))},
        **saved((index, b.gated_seconds, b.ungated_seconds) for index, b in timed).named("time_saved"),
        **ratio(
            (rollout.cluster, rollout.calls - ours.calls, rollout.calls - most.calls)
            for rollout, ours, most in zip(rollouts, outcomes["gate"], outcomes["ceiling"], strict=True)
        ).named("share_of_ceiling"),
        "diverged": sum(pair.diverged for pair in pairs),
        "failed_readings": sum(pair.failed_readings for pair in pairs),
        "settings": {
            kind: rule.model_dump(include={"chosen", "threshold", "most_calls", "confidence", "call_limit"})
            for kind, rule in gate.rules.items()
        },
        "rules": rules,
        "groups": {side: _groups(pairs, side) for side in ("ungated", "gated")},
        "against_threshold": against_threshold(rollouts, outcomes["gate"], swept["confidence"]),
        "curves": {name: sweep.curve() for name, sweep in swept.items()},
        "failures": progress.failures,
    }


def _groups(pairs: Sequence[Pair], side: str) -> Figures:
    found = [(pair.rollout.cluster, pair.groups[side]) for pair in pairs]
    return {g.value: share((cluster, own is g) for cluster, own in found).named("share") for g in Group}


def _warnings(gate: Gate, figures: Figures, pairs: Sequence[Pair]) -> Iterator[str]:
    for name, error in list(figures["failures"].items())[:1]:
        yield f"{figures['errors']} items failed and are on neither side, such as {name}: {error}"
    if count := figures["failed_readings"]:
        yield f"{count} of the gate's readings failed, and it let the model go on."
    if count := figures["diverged"]:
        yield f"On {count} items the two rollouts differed before the gate acted, which adds noise."
    if ungated := [pair.rollout.kind for pair in pairs if pair.rollout.kind not in gate.rules]:
        yield f"The gate has no rule for {KIND_NAMES[ungated[0]]}, so it passed {len(ungated)} items unread."
    if count := sum(pair.cost is None or pair.gated.tokens is None for pair in pairs):
        yield f"The backend did not count the tokens of {count} items, which are in no figure of tokens."
    if (ci := figures["acc_change_ci"]) and ci[1] < -gate.budget:
        yield "On these items the gate loses more than its budget."


def _save(folder: Path, figures: Figures, pairs: Sequence[Pair], outcomes: dict[str, list[Outcome]]) -> None:
    from veg_rl.gating.evaluation.plot import plot_evaluation

    rows = (
        {"id": pair.id, "stopped": pair.stopped}
        | {name: asdict(own[index]) for name, own in outcomes.items()}
        for index, pair in enumerate(pairs)
    )
    write_json(folder / "evaluation.json", figures)
    write_text(folder / "outcomes.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    plot_evaluation(figures, folder / "evaluation.png")
