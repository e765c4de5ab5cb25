"""The items of one audit, as every arm will see them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.levels.replay import Recording, prompted_as_recorded
from veg_rl.audit.store.folder import Items
from veg_rl.audit.store.recordings import load_recordings
from veg_rl.data import benchmark_of, fingerprint, load_samples, shuffle_options
from veg_rl.data.benchmarks import METRIC_OF
from veg_rl.data.formats import decoding_as
from veg_rl.data.items import check_samples, with_joined_clusters, with_metric
from veg_rl.data.shuffling import usual_letter
from veg_rl.errors import InputError
from veg_rl.markup import Markup
from veg_rl.metrics import Metric
from veg_rl.nouns import Question, Sample
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import AuditSettings, ItemSettings
from veg_rl.settings.fields import check_keywords

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workload:
    source: str | None
    benchmark: str | None
    samples: Sequence[Sample]
    settings: AuditSettings  # with `shuffle_options` resolved for this data
    recordings: Mapping[str, Recording]  # by id, if the rollouts were made elsewhere

    @classmethod
    def load(
        cls,
        data: str | Path | Sequence[Sample] | None,
        settings: AuditSettings,
        image_root: str | Path | None,
        limit: int | None,
        trajectories: str | Path | None = None,
        encoding: str | None = None,
        metric: Metric | None = None,
    ) -> Self:
        check_keywords(ItemSettings, limit=limit, metric=metric)
        if (data := trajectories if data is None else data) is None:
            raise InputError("give `data`, or `trajectories` that hold their items")
        source = benchmark = None
        first = None if trajectories else limit
        if isinstance(data, str | Path):
            with decoding_as(encoding):
                samples = load_samples(data, image_root, first)
            source, benchmark = str(data), benchmark_of(data)
        else:
            samples = check_samples(data)[:first]
        if not samples or len({sample.id for sample in samples}) < len(samples):
            raise InputError(f"{source or 'the data'} must hold at least one item, and no id twice")
        samples = with_joined_clusters(list(_scored(samples, metric, benchmark, source or "the data")))

        if trajectories:
            own = source == str(trajectories)
            with decoding_as(encoding):
                recorded = load_recordings(Path(trajectories), samples, own, limit)
            recordings = {recording.sample.id: recording for recording in recorded}
            samples = [recording.sample for recording in recordings.values()]
            return cls(source, benchmark, samples, _replaying(settings), recordings)

        shuffle = settings.shuffle_options
        if shuffle is None:
            first = benchmark is not None and {s.answer for s in samples if not s.free_text} == {"A"}
            if shuffle := first or usual_letter(samples) is not None:
                log.info(
                    "In %s the gold option keeps one place, so the options are shuffled.",
                    benchmark or source or "the data",
                )
        if shuffle:
            samples = [shuffle_options(sample, settings.seed) for sample in samples]
        return cls(source, benchmark, samples, settings.model_copy(update={"shuffle_options": shuffle}), {})

    @property
    def items(self) -> Items:
        said = sorted(repr((k, r.system, r.question, r.turns(Markup()))) for k, r in self.recordings.items())
        return Items(
            count=len(self.samples),
            digest=fingerprint(self.samples),
            labels=f"{seed_for(*sorted(repr((s.id, s.category, s.subcategory)) for s in self.samples)):016x}",
            benchmark=self.benchmark,
            trajectories=f"{seed_for(*said):016x}" if said else None,
            crops_assumed=not all(recording.shows_images for recording in self.recordings.values()),
        )

    @property
    def largest(self) -> Question:
        """The question with the most pixels, which is the likeliest to show a fault of the set-up."""
        return max(self.samples, key=lambda s: sum(photo.size.area for photo in s.question.photos)).question

    def most_calls(self, dialect: Dialect) -> int:
        """The most calls that any conversation of this audit can hold."""
        if self.recordings:
            return max(prompted_as_recorded(dialect, r).limits.max_calls for r in self.recordings.values())
        if self.settings.crops == "gold":
            return max(len(sample.boxes) for sample in self.samples)
        return dialect.limits.max_calls

    def check(self, dialect: Dialect) -> None:
        for sample in self.samples if self.settings.crops == "gold" else ():
            if not 1 <= len(sample.boxes) <= dialect.limits.max_calls:
                raise InputError(
                    f"{self.source or 'the data'}, item {sample.id!r}: gold crops need 1 to "
                    f"{dialect.limits.max_calls} `boxes` (the call limit), and it has {len(sample.boxes)}"
                )


def _scored(
    samples: Sequence[Sample], metric: Metric | None, benchmark: str | None, source: str
) -> Iterator[Sample]:
    if metric and not any(sample.free_text for sample in samples):
        raise InputError(f"the metric {metric} scores free text, and every item of {source} has options")
    for sample in samples:
        try:
            yield with_metric(sample, metric or sample.metric or METRIC_OF.get(benchmark))
        except InputError as error:
            raise InputError(f"{source}, item {sample.id!r}: {error}") from None


def _replaying(settings: AuditSettings) -> AuditSettings:
    """Allow only the step level: a new arm would differ from a recorded one beyond the intervention."""
    fresh_arms = "levels" in settings.model_fields_set and settings.levels != ("step",)
    if fresh_arms or settings.controls or settings.crops == "gold" or settings.shuffle_options:
        raise InputError("recorded trajectories allow only the step level, with their own crops and options")
    return settings.model_copy(update={"levels": ("step",), "shuffle_options": False})
