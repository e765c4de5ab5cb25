"""The recipe's items: one set or a weighted mix, and those that are held out of training."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self

from veg_rl.audit.store.folder import short_names
from veg_rl.audit.store.workload import Workload
from veg_rl.data import split_by_image
from veg_rl.data.items import check_held_out
from veg_rl.errors import InputError
from veg_rl.nouns import Sample
from veg_rl.rewards.episodes.metrics import SET_COLUMN
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import AuditSettings
from veg_rl.settings.training import RecipeConfig

_MOST_REPEATS = 1000


@dataclass(frozen=True)
class Splits:
    training: list[Sample]
    held_out: list[Sample]  # for the audits before and after, which give the verdict
    watched: list[Sample]  # for the audits in training
    weights: Mapping[str, float]  # by the name of a set. Empty if they are drawn from by their sizes
    seed: int

    @classmethod
    def of(cls, recipe: RecipeConfig, seed: int, *, choosing: bool) -> Self:
        """If the audits in training are `choosing` the weights, they get items of their own.

        The best of many audits flatters, so its items cannot give the verdict too.
        """
        if not (sources := recipe.dataset_name):
            raise InputError("give dataset_name: the training items")
        if len(set(sources)) < len(sources):
            raise InputError("`dataset_name` names a set twice; `dataset_weights` draws from it more often")

        def load(source: str, limit: int | None = None) -> list[Sample]:
            """As an audit does, which shuffles the options if the gold one keeps one place."""
            settings, reading = AuditSettings(seed=seed), (recipe.encoding, recipe.metric)
            return list(Workload.load(source, settings, recipe.image_root, limit, None, *reading).samples)

        def split(items: list[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
            kept, others = split_by_image(items, recipe.audit_share, seed)
            return kept, (_by_set(others) if len(sources) > 1 else others)[: recipe.audit_limit]

        names = short_names(sources)
        items = (
            load(sources[0])
            if len(sources) == 1
            else [
                replace(sample, id=f"{name}/{sample.id}", columns={**sample.columns, SET_COLUMN: name})
                for name, source in zip(names, sources, strict=True)
                for sample in load(source)
            ]
        )
        if recipe.audit_dataset is None:
            items, held_out = split(items, seed)
        else:
            check_held_out(items, held_out := load(recipe.audit_dataset, recipe.audit_limit))
        items, watched = split(items, seed_for(seed, "choice")) if choosing else (items, held_out)
        weights = dict(zip(names, recipe.dataset_weights or (), strict=False)) if len(sources) > 1 else {}
        return cls(items, held_out, watched, weights, seed)

    def weighted(self, items: Sequence[Sample]) -> list[Sample]:
        """With repeats, so that each set's share is that of its weight. No item is left out."""
        if not self.weights:
            return list(items)
        sets = _sets(sorted(items, key=lambda sample: seed_for(self.seed, sample.id, "repeat")))
        scale = max(len(own) / self.weights[name] for name, own in sets.items())
        counts = {name: round(scale * self.weights[name]) for name in sets}
        if name := next(
            (name for name, own in sets.items() if counts[name] > _MOST_REPEATS * len(own)), None
        ):
            raise InputError(f"`dataset_weights` would repeat each item of {name} over {_MOST_REPEATS} times")
        return [
            s
            for name, own in sets.items()
            for s in (own * math.ceil(counts[name] / len(own)))[: counts[name]]
        ]


def _sets(items: Sequence[Sample]) -> dict[str, list[Sample]]:
    sets = defaultdict(list)
    for sample in items:
        sets[sample.columns[SET_COLUMN]].append(sample)
    return dict(sorted(sets.items()))


def _by_set(items: Sequence[Sample]) -> list[Sample]:
    """Each set is a category, so audits give its figures. The sets take turns, so a limit keeps all."""
    in_turns = (sample for turn in zip_longest(*_sets(items).values()) for sample in turn if sample)
    return [replace(s, category=s.columns[SET_COLUMN], subcategory=s.category) for s in in_turns]
