"""Everything that one audit is asked to do, as typed settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.store.workload import Workload
from veg_rl.errors import InputError
from veg_rl.models.model import Model, Source
from veg_rl.models.services import ServiceSettings
from veg_rl.nouns import Sample
from veg_rl.settings.audit import AuditSettings, DialectChoice, ItemSettings, RunSettings, SurveySettings
from veg_rl.settings.fields import sort_keywords


@dataclass
class AuditPlan(ItemSettings, RunSettings):
    model: Model
    data: str | Path | Sequence[Sample] | None
    settings: AuditSettings = field(default_factory=AuditSettings)
    dialect: DialectChoice = field(default_factory=DialectChoice)
    services: ServiceSettings = field(default_factory=ServiceSettings)
    searching: SurveySettings | None = None  # with this, the run is itself a survey

    @classmethod
    def of(
        cls,
        model: Source | Model,
        data: str | Path | Sequence[Sample] | None,
        settings: AuditSettings | None,
        keywords: Mapping[str, Any],
    ) -> Self:
        """From the arguments of `run_audit`."""
        kinds = Model, AuditSettings, DialectChoice, ServiceSettings, cls
        options, changes, dialect, services, own = sort_keywords(keywords, *kinds)
        if nested := own.keys() & {"model", "data", "settings", "services", "searching"}:
            raise InputError(f"bad setting: {min(nested)}: unknown key")
        subject, settings = Model.of(model, **options), AuditSettings.taken_from(changes, settings)
        return cls(subject, data, settings, DialectChoice(**dialect), ServiceSettings(**services), **own)

    def for_seeds(self, seeds: Sequence[int]) -> dict[str, Self]:
        """By the names of their folders."""
        return {
            f"seed-{n}": replace(self, settings=self.settings.model_copy(update={"seed": n})) for n in seeds
        }

    def offered_dialect(self) -> Dialect:
        """The model's dialect with the user's changes, offering the user's tools."""
        return self.services.functions.offered_in(self.model.chosen_dialect(self.dialect))

    def load(self) -> Workload:
        return Workload.load(
            self.data,
            self.settings,
            self.image_root,
            self.limit,
            self.trajectories,
            self.encoding,
            self.metric,
        )
