"""From a survey's readings to each item's need, and to what training could gain."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

from veg_rl.audit.figures.looking import hits
from veg_rl.audit.figures.schema import Figures, Part
from veg_rl.audit.figures.stats import Estimate, difference, share
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.search import (
    LEAST_MARGIN,
    Crop,
    Look,
    ReadingKind,
    Search,
    Target,
    gives,
    is_right,
    is_sure,
)
from veg_rl.audit.store.folder import FORMAT_VERSION, Run
from veg_rl.audit.store.needs import Finding
from veg_rl.errors import InputError
from veg_rl.images import Box
from veg_rl.nouns import Need, Sample
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import Thresholds

LUCK = 0.025  # the margin is the lead that the search for a wrong answer passes this often
_GOOD, _NEARLY_BEST = 0.5, 0.25  # how far behind the best crop another may read, as a share of its lead
_PLACE_STEPS = 48  # a side; halves, thirds and their halves all fall on these
_FOLDS = 5  # whatever is chosen on the items is scored on clusters that had no part in the choice
_PLACES = list(product([0.1, 0.3, 0.5, 0.7, 0.9], repeat=2))  # where a fixed crop's centre can be


class SurveyAccuracy(Figures):
    no_crop: Estimate
    fixed_crop: Estimate  # at one place for all items, which is chosen on other clusters
    best_crop: Estimate  # net of luck
    best_crop_raw: Estimate
    luck: Estimate  # how much more often the search for a wrong answer makes the model give that answer
    headroom: Estimate  # `best_crop` less `no_crop`
    from_aim: Estimate  # `best_crop` less `fixed_crop`


class SurveyPart(Figures):
    n: int
    needs: dict[str, Part]
    lucky_boxes: Estimate  # the share of items on which a wrong answer gets a box
    teachable: Estimate  # those with a need other than unknown, net of the lucky boxes
    accuracy: SurveyAccuracy
    # On the items with gold boxes that got a box: it shows the answer; any of their largest crops does.
    boxes_hit: Estimate
    chance_hit: Estimate


class SurveySummary(SurveyPart):
    format_version: int
    kind: str
    model: str
    dialect: str
    thresholds: Thresholds
    planned: int
    errors: int
    margins: dict[str, float]  # by the kind of reading
    readings: dict[str, int]  # how many items have each
    crops_read: int
    categories: dict[str, SurveyPart]
    unknown: list[str]  # those items' ids
    warnings: list[str]


def margins(records: Sequence[Record]) -> dict[ReadingKind, float]:
    """For each kind of reading, the lead that makes a box."""
    lucky: dict[ReadingKind, list[float]] = defaultdict(list)
    for search in map(_search, records):
        lucky[search.reading] += [lead for lead, _ in _wrong_leads(search)[:1]]
    # The rank is that of conformal prediction, so that few items err towards a wider margin.
    ranks = {kind: min(math.ceil((len(own) + 1) * (1 - LUCK)), len(own)) for kind, own in lucky.items()}
    return {kind: max([LEAST_MARGIN, *sorted(own)[: ranks[kind]]]) for kind, own in sorted(lucky.items())}


def findings(records: Sequence[Record], thresholds: Thresholds) -> dict[str, Finding]:
    """Overlapping crops often show the same evidence, and noise would then choose among them.

    So of those that are nearly as good as the best, the first is at the place where most items with the same
    question have one. Lessons learn such boxes sooner.
    """
    needed = margins(records)
    priors = ((record, _search(record).looks[0]) for record in records)
    known = {r.sample.id for r, prior in priors if is_sure(r.sample, prior, thresholds) and _right(r, prior)}
    helping = {r.sample.id: _helping(_search(r), needed) for r in records if r.sample.id not in known}

    def nearly_best(sample: Sample) -> dict[tuple[object, ...], Crop]:
        near = (crop for crop, behind in helping.get(sample.id, ()) if behind <= _NEARLY_BEST)
        return {(sample.question.text, _place(crop, sample)): crop for crop in near}

    votes = Counter(place for record in records for place in nearly_best(record.sample))

    def finding(sample: Sample) -> Finding:
        if not (near := nearly_best(sample)):
            return Finding(Need.NONE if sample.id in known else Need.UNKNOWN)
        first = near[max(near, key=votes.__getitem__)]
        others = (crop.box for crop, _ in helping[sample.id] if crop != first and crop.image == first.image)
        return Finding(Need.CROP, (first.box, *others), first.image)

    return {record.sample.id: finding(record.sample) for record in records}


def _helping(search: Search, needed: Mapping[ReadingKind, float]) -> list[tuple[Crop, float]]:
    """The crops that help, best first, each with how far it reads behind the best."""
    if not _gets_a_box(search, "gold", needed):
        return []
    leads = search.leads()
    lead, best = leads[0]
    behind = ((look.crop, (best.gold - look.gold) / lead) for _, look in leads)
    return [(crop, share) for crop, share in behind if crop and share <= _GOOD]


def _gets_a_box(search: Search, target: Target, needed: Mapping[ReadingKind, float]) -> bool:
    if not (leads := search.leads(target)):
        return False
    lead, look = leads[0]
    # A letter's gap can rise a long way and leave another option ahead.
    ahead = search.reading != "gap" or getattr(look, target) > 0
    return ahead and lead > needed.get(search.reading, LEAST_MARGIN)


def _place(crop: Crop, sample: Sample) -> tuple[int, ...]:
    """The same for the same window of the bank on images of other sizes."""
    size = sample.question.photos[crop.image].size
    return crop.image, *(round(_PLACE_STEPS * value / size[at % 2]) for at, value in enumerate(crop.box))


def summarise_survey(run: Run, thresholds: Thresholds, found: Mapping[str, Finding]) -> SurveySummary:
    records = run.records
    if not records:
        raise InputError(f"{run.folder} holds no finished item")
    lucky = dict(_cross_fitted(records, _gets_a_lucky_box))
    fixed = dict(_cross_fitted(records, _right_with_a_fixed_crop))

    def part(own: Sequence[Record]) -> SurveyPart:
        needs = {r.sample.id: found[r.sample.id].need for r in own}
        members = {need: [(r.cluster, needs[r.sample.id] is need) for r in own] for need in Need}
        teachable = (
            (r.cluster, 1 if need is Need.NONE else (need is Need.CROP) - (lucky[r.sample.id] or 0))
            for r, need in zip(own, needs.values(), strict=True)
        )
        boxed = [r for r in own if found[r.sample.id].crops and (r.sample.answer_boxes or r.sample.boxes)]
        return SurveyPart(
            n=len(own),
            needs={
                need.value: Part(count=sum(member for _, member in rows), share=share(rows))
                for need, rows in members.items()
            },
            lucky_boxes=share((r.cluster, lucky[r.sample.id]) for r in own),
            teachable=_net_share(list(teachable)),
            accuracy=_accuracy(own, fixed),
            boxes_hit=share((r.cluster, _holds(r.sample, found[r.sample.id])) for r in boxed),
            chance_hit=share((r.cluster, _chance(r)) for r in boxed),
        )

    names = sorted({record.sample.category for record in records if record.sample.category})
    kinds = [_search(record).reading for record in records]
    return SurveySummary(
        **dict(part(records)),
        format_version=FORMAT_VERSION,
        kind="survey",
        model=run.manifest.model["name"],
        dialect=run.manifest.dialect.name,
        thresholds=Thresholds(**dict(thresholds)),
        planned=run.manifest.planned,
        errors=len(run.failures),
        margins={str(kind): margin for kind, margin in margins(records).items()},
        readings={kind: kinds.count(kind) for kind in sorted(set(kinds))},
        crops_read=sum(len(_search(record).looks) - 1 for record in records),
        categories={name: part([r for r in records if r.sample.category == name]) for name in names},
        unknown=[name for name, finding in found.items() if finding.need is Need.UNKNOWN],
        warnings=[],
    )


def _accuracy(records: Sequence[Record], fixed: dict[str, float | None]) -> SurveyAccuracy:
    prior = [_right(record, _search(record).looks[0]) for record in records]
    best = [_right(record, _search(record).best()) for record in records]
    luck = list(map(_luck, records))
    net = [None if lucky is None else right - lucky for right, lucky in zip(best, luck, strict=True)]
    same_place = [fixed[record.sample.id] for record in records]

    def rows(values: Sequence[float | None]) -> list[tuple[str, float | None]]:
        return [(record.cluster, value) for record, value in zip(records, values, strict=True)]

    def gain(over: Sequence[float | None]) -> Estimate:
        changes = [None if a is None or b is None else a - b for a, b in zip(net, over, strict=True)]
        return difference(rows(changes))

    return SurveyAccuracy(
        no_crop=share(rows(prior)),
        fixed_crop=share(rows(same_place)),
        best_crop=_net_share(rows(net)),
        best_crop_raw=share(rows(best)),
        luck=difference(rows(luck)),
        headroom=gain(prior),
        from_aim=gain(same_place),
    )


def _net_share(rows: Sequence[tuple[str, float | None]]) -> Estimate:
    """A share less a rate of luck, which sampling can push outside 0 to 1."""
    net = difference(rows)
    if net.value is None:
        return net
    value, *ends = (min(max(each, 0.0), 1.0) for each in (net.value, *(net.ci or ())))
    return Estimate(value, (min(ends[0], value), max(ends[1], value)) if ends else None)


def _luck(record: Record) -> int | None:
    if (search := _search(record)).wrong is None:
        return None
    lucky, before = (
        gives(record.sample, search.wrong, own.answer) for own in (search.best("wrong"), search.looks[0])
    )
    return lucky - before


_Score = Callable[[Record], float | None]


def _cross_fitted(
    records: Sequence[Record], fit: Callable[[Sequence[Record]], _Score]
) -> Iterator[tuple[str, float | None]]:
    """Each item's score under what `fit` chooses on the other folds. With one cluster it is missing."""
    clusters = sorted({record.cluster for record in records}, key=lambda name: seed_for(name, "fold"))
    fold_of = {name: index % _FOLDS for index, name in enumerate(clusters)}
    for fold in set(fold_of.values()):
        others = [record for record in records if fold_of[record.cluster] != fold]
        score = fit(others) if others else lambda _: None
        yield from ((r.sample.id, score(r)) for r in records if fold_of[r.cluster] == fold)


def _gets_a_lucky_box(others: Sequence[Record]) -> _Score:
    needed = margins(others)

    def score(record: Record) -> float | None:
        return _gets_a_box(search, "wrong", needed) if _wrong_leads(search := _search(record)) else None

    return score


def _right_with_a_fixed_crop(others: Sequence[Record]) -> _Score:
    totals = [sum(column) for column in zip(*map(_right_by_place, others), strict=True)]
    return lambda record: _right_by_place(record)[totals.index(max(totals))]


def _right_by_place(record: Record) -> list[bool]:
    """With the largest crop of the first image that is nearest to each place."""
    (width, height), (prior, *looks) = record.sample.question.photo.size, _search(record).looks
    centres = {
        ((crop.box.x1 + crop.box.x2) / 2 / width, (crop.box.y1 + crop.box.y2) / 2 / height): _right(
            record, look
        )
        for look in looks
        if (crop := look.crop) and crop.depth == 1 and crop.image == 0
    } or {(0.5, 0.5): _right(record, prior)}
    return [centres[min(centres, key=lambda centre: math.dist(centre, place))] for place in _PLACES]


def _holds(sample: Sample, finding: Finding) -> bool:
    return _shows(sample, finding.image, finding.crops[0])


def _chance(record: Record) -> float:
    """The share of the bank's largest crops that show the answer."""
    crops = [look.crop for look in _search(record).looks if look.crop and look.crop.depth == 1]
    return sum(_shows(record.sample, crop.image, crop.box) for crop in crops) / len(crops)


def _shows(sample: Sample, image: int, box: Box) -> bool:
    return image == sample.box_image and bool(hits(sample, box).any())


def _right(record: Record, look: Look) -> bool:
    """A judge's verdict, or that of a user's function, overrules matching."""
    return record.verdicts.get(look.answer or "", is_right(record.sample, look.answer))


def _wrong_leads(search: Search) -> list[tuple[float, Look]]:
    return [] if search.wrong is None else search.leads("wrong")


def _search(record: Record) -> Search:
    assert record.search is not None, "the record is an audit's"
    return record.search
