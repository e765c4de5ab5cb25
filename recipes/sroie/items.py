"""From receipts to four splits of items, with no shop in two of them.

Only the audited splits carry the published boxes, so no survey, lesson or reward can use one.
"""

import json
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sroie.options import blind_accuracy, near_misses
from sroie.receipts import Receipt, read_receipts, shops
from veg_rl import InputError
from veg_rl.data import load_samples
from veg_rl.files import make_folder, write_json, write_text
from veg_rl.images import Box, Grid, Size, View
from veg_rl.seeds import seed_for

log = logging.getLogger(__name__)

QUESTIONS = {
    "company": "Which company issued this receipt?",
    "date": "What is the date on this receipt?",
    "total": "What is the total amount on this receipt?",
}
# Of the shops. The reward trains on pages that the model was not taught on, and so does not know by heart.
SPLITS = {"teach": 0.32, "train": 0.33, "dev": 0.1, "test": 0.25}
_AUDITED = ("dev", "test")
_MOST_OF_A_SHOP = 6
_MARGIN = 0.03  # of the printed width
_WIDEST = 1024  # pixels
_ROWS = Grid(1, 6)  # as in the dialect
_CLOSE_UP_SHARE = 0.6  # of the receipts; it makes about a fifth of the items


def write_items(data: Path, folder: Path, seed: int, counts: Mapping[str, int | None]) -> None:
    """Write so many receipts of each split, or all, and last of all `items.json`, which describes them.

    `SPLIT.jsonl` asks in free text, and `SPLIT-choice.jsonl` asks the same with options.
    """
    receipts = read_receipts(data)
    shop_of = shops(receipt.company for receipt in receipts)
    splits = _split(receipts, shop_of, seed)
    make_folder(folder / "pages")
    facts: dict[str, Any] = {"receipts": len(receipts), "shops": len(set(shop_of.values())), "splits": {}}
    for split, count in counts.items():
        own = _across_shops(splits[split], shop_of, count, seed)
        rows = [row for receipt in own for row in _rows(receipt, splits[split], shop_of, folder, seed)]
        if not rows:
            raise InputError(f"{data} has too few shops: none is left for the split `{split}`")
        random.Random(seed_for(seed, split)).shuffle(rows)  # so that the first N items are a fair sample
        for row in rows:
            places, band = row.pop("places"), row.pop("random_band")
            if split in _AUDITED:
                row |= {"boxes": places[:1], "answer_boxes": places}
            elif split == "teach":  # so the starter learns to call, and not where
                row["boxes"] = [band]
        for suffix, choice in (("", False), ("-choice", True)):
            lines = (json.dumps(row) + "\n" for row in rows if ("options" in row) is choice)
            write_text(folder / f"{split}{suffix}.jsonl", "".join(lines))
        items, clusters = sum("options" not in row for row in rows), {row["cluster"] for row in rows}
        facts["splits"][split] = {"items": items, "receipts": len(own), "shops": len(clusters)}
    write_json(folder / "items.json", facts | {"options_alone": _check_options(folder, counts)})


def _across_shops(
    receipts: Sequence[Receipt], shop_of: dict[str, str], count: int | None, seed: int
) -> list[Receipt]:
    """So many, with no shop's second before every shop's first. Intervals narrow with the number of shops."""
    taken, turns = Counter[str](), {}
    for receipt in receipts:
        taken[shop := shop_of[receipt.company]] += 1
        turns[receipt.name] = taken[shop], seed_for(seed, shop, "turn")
    chosen = sorted(turns, key=turns.__getitem__)[:count]
    return [receipt for receipt in receipts if receipt.name in chosen]


def _split(receipts: Sequence[Receipt], shop_of: dict[str, str], seed: int) -> dict[str, list[Receipt]]:
    by_shop = defaultdict(list)
    for receipt in sorted(receipts, key=lambda receipt: seed_for(seed, receipt.name)):
        by_shop[shop_of[receipt.company]].append(receipt)
    splits: dict[str, list[Receipt]] = {split: [] for split in SPLITS}
    counts = dict.fromkeys(SPLITS, 0)
    # Shops are dealt out from the largest, so that each split gets its share of large and of small ones.
    for shop in sorted(
        by_shop, key=lambda shop: (-len(by_shop[shop][:_MOST_OF_A_SHOP]), seed_for(seed, shop))
    ):
        split = min(SPLITS, key=lambda split: counts[split] / SPLITS[split])
        splits[split] += by_shop[shop][:_MOST_OF_A_SHOP]
        counts[split] += 1
    return splits


def _rows(
    receipt: Receipt, split: Sequence[Receipt], shop_of: dict[str, str], folder: Path, seed: int
) -> Iterator[dict[str, Any]]:
    shop, page = shop_of[receipt.company], _page(receipt)
    shown = {receipt.name: page}
    if close_up := _close_up(receipt, page, random.Random(seed_for(seed, receipt.name, "close-up"))):
        shown[f"{receipt.name}-close"] = close_up
    for name, view in shown.items():
        view.render().save(folder / (image := f"pages/{name}.png"), compress_level=1)
        bands = _ROWS.placements(Size(view.size.width, view.size.height // 3), view.size)
        for kind, (answer, places) in receipt.fields.items():
            if not (boxes := [_on_page(place, view) for place in places if place.overlap(view.box) == 1]):
                continue
            row: dict[str, Any] = {
                "image": image,
                "question": QUESTIONS[kind],
                "category": kind,
                "cluster": shop,
            }
            row |= {"places": boxes, "random_band": random.Random(seed_for(seed, name, kind)).choice(bands)}
            yield row | {"id": f"{name}-{kind}-text", "answer": answer}

            # Another spelling of this shop's name would be a second right option. So would two of another's.
            donors = [other for other in split if kind in other.fields and shop_of[other.company] != shop]
            others = [shop_of[d.company] if kind == "company" else d.fields[kind].answer for d in donors]
            if options := near_misses(
                kind, answer, others, random.Random(seed_for(seed, name, kind, "options"))
            ):
                choice = {"options": options, "answer": "ABCD"[options.index(answer)]}
                yield row | choice | {"id": f"{name}-{kind}-choice"}


def _close_up(receipt: Receipt, page: View, rng: random.Random) -> View | None:
    """A sixth of the page with some answer on it. Its print is large enough to be read with no crop."""
    width, height = page.box.size
    left, top = page.box[:2]
    sixths = _ROWS.placements(Size(width, height // 6), page.box.size)
    on_scan = (Box(left, top + y1, left + width, top + y2) for _, y1, _, y2 in sixths)
    places = [place for field in receipt.fields.values() for place in field.places]
    answering = [box for box in on_scan if any(place.overlap(box) == 1 for place in places)]
    if not answering or rng.random() >= _CLOSE_UP_SHARE:
        return None
    return View(page.photo, rng.choice(answering), Size(page.size.width, round(page.size.height / 6)))


def _page(receipt: Receipt) -> View:
    """The printed part of the scan. One receipt in six lies on an otherwise empty A4 sheet."""
    (x1, y1, x2, y2), scan = receipt.printed, receipt.scan
    margin = round(_MARGIN * (x2 - x1))
    box = Box(
        max(x1 - margin, 0),
        max(y1 - margin, 0),
        min(x2 + margin, scan.size.width),
        min(y2 + margin, scan.size.height),
    )
    scale = min(1, _WIDEST / box.size.width)
    return View(scan, box, Size(*(round(side * scale) for side in box.size)))


def _on_page(place: Box, page: View) -> Box:
    moved = Box(*(value - page.box[index % 2] for index, value in enumerate(place)))
    return moved.rescaled(page.box.size, page.size)


def _check_options(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    splits = [load_samples(folder / f"{split}-choice.jsonl") for split in names]
    figures: dict[str, Any] = {}
    for kind in QUESTIONS:
        blind = blind_accuracy([[s for s in split if s.category == kind] for split in splits])
        figures |= blind.named(kind)
        if blind.value and blind.ci and blind.ci[0] > 0.25:
            log.warning(
                "The options alone tell the %s %.0f%% of the time; chance is 25%%.", kind, 100 * blind.value
            )
    return figures
