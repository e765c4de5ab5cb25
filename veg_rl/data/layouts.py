"""What is particular to each published copy of a benchmark. A layout is known by its columns."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from veg_rl.data.benchmarks import METRIC_OF, VISUALPROBE_LEVELS, VSTAR_CATEGORIES
from veg_rl.data.formats import read_rows
from veg_rl.data.image_cells import is_video
from veg_rl.data.rows import File, Row, column_name, keyword, text
from veg_rl.errors import InputError

_VISUALPROBE = {f"visual_probe_{level}": level for level in VISUALPROBE_LEVELS}
_VLMEVALKIT = re.compile(r"(docvqa|textvqa|chartqa)_(val|test)(_local)?", re.IGNORECASE)


def recognise(row: Row) -> str | None:
    """The benchmark of a table's first row. Where two have the same columns, the file's name decides."""
    path = Path(str(row.file)).absolute()
    category = str(row.get("category"))
    if _is_vstar_list(row) or (row.has("bbox", "target_object") and category in VSTAR_CATEGORIES):
        return "vstar"
    if row.has("problem", "data_source"):
        return "visualprobe" if category in _VISUALPROBE else "vstar" if category == "vstar_bench" else None
    if (row.has("index") or row.has("qid")) and re.fullmatch(r"(?i)vstar_?(bench)?(_local)?", path.stem):
        return "vstar"
    if row.has("cycle_category"):
        for name in (path.stem, path.parent.name):
            if len(sizes := set(re.findall(r"(?<!\d)([48]k)(?![a-z])", name.lower()))) == 1:
                return f"hrbench-{sizes.pop()}"
    if _is_treebench(row):
        return "treebench"
    if is_zoombench(row):
        return "zoombench"
    if _is_realworld(row) and re.search(r"(?i)realworld[-_]?lite", str(path)):
        return "mme-realworld-lite"
    return _text_benchmark(row)


def _text_benchmark(row: Row) -> str | None:
    """lmms-eval's copy of DocVQA, TextVQA or ChartQA by its columns, and VLMEvalKit's by its file's name."""
    if row.has("questionid", "ucsf_document_id"):
        return "docvqa"
    if row.has("question_tokens", "flickr_original_url"):
        return "textvqa"
    if row.cells.get("type") in ("human_test", "augmented_test"):
        return "chartqa"
    named = row.has("index") and _VLMEVALKIT.fullmatch(row.file.stem)
    return named[1].lower() if named else None


def _is_vstar_list(row: Row) -> bool:
    return row.has("text", "label", "question_id") and row.get("category") in VSTAR_CATEGORIES


def _is_realworld(row: Row) -> bool:
    return row.has("answer_choices", "task", "subtask") or row.has("multi_choice_options", "l2_category")


def _is_treebench(row: Row) -> bool:
    return row.has("target_instances", "multi_choice_options", "category")


def is_zoombench(row: Row) -> bool:
    """The hub's copy, or the JSON that its authors' script makes of it, which has no boxes."""
    converted = row.has("crop_images", "query") and re.fullmatch(r"(?i)zoom[-_]?bench", row.file.stem)
    return row.has("crop_image", "bbox", "question_type") or bool(converted)


def table_rows(table: File) -> Iterator[Row]:
    """The rows of a file, or of one of V*'s folders."""
    if not table.is_dir():
        yield from read_rows(table)
        return
    files = sorted((f for f in table.iterdir() if not f.name.startswith(".")), key=lambda file: file.name)
    images = {file.stem: file.name for file in files if file.suffix.lower() != ".json"}
    for file in files:
        for row in read_rows(file) if file.suffix.lower() == ".json" else ():
            if file.stem not in images:
                raise InputError(f"{file} has no image of the same name beside it")
            name = f"{table.name}/{file.stem}"
            implied = {"id": name, "image": f"{table.name}/{images[file.stem]}", "category": table.name}
            yield replace(row, cells=row.cells | implied | {"answer": "A"})  # the first option is right


def in_our_terms(row: Row) -> Row:
    """The row with what its layout implies spelled out, so that all copies of a benchmark agree."""
    cells = row.cells
    if benchmark := _text_benchmark(row):  # free text: `B` may be read off a form
        own: dict[str, object] = {"options": [], "metric": METRIC_OF[benchmark]}
        own |= {"id": cells["questionid"]} if row.has("questionid") else {}
        if kind := re.search("human|augmented", f"{cells.get('type')} {cells.get('split')}"):
            own["category"] = kind[0]
        return replace(row, cells=own | cells)
    if row.has("answer_choices", "task", "subtask"):
        category = "/".join(text(cells[column], column) for column in ("task", "subtask"))
        return replace(row, cells=cells | {"category": category, "subcategory": cells.get("category")})
    if row.has("cycle_category", "category"):  # a variant spelling would count as another option order
        return replace(row, cells=cells | {k: keyword(cells[k], k) for k in ("cycle_category", "category")})
    if _is_treebench(row) and isinstance(options := cells["multi_choice_options"], str):
        lettered = re.sub(r"(?m)^ *([A-K]) +(?=\S)", r"\1. ", options)  # some letters lack their full stop
        return replace(row, cells=cells | {"multi_choice_options": lettered})
    if is_zoombench(row):
        kind = cells.get("question_type")
        implied: dict[str, object] = {"category": kind} | ({"options": []} if kind == "blank" else {})
        written = {k: v for k, v in row.written.items() if column_name(k) != "crop_image"}
        return replace(row, cells=implied | cells, written=written)
    source = str(cells.get("data_source"))
    if row.has("problem") and source.startswith("visual_probe"):  # free text: `B` may be read off a sign
        return replace(row, cells={"options": [], "category": _VISUALPROBE.get(source, source)} | cells)
    if not row.has("category") and (source == "vstar_bench" or row.has("qid")):
        clues = f"{row.get('id')} {str(row.get('image'))[:256]}"
        found = next((name for name in VSTAR_CATEGORIES if name in clues), None)
        return replace(row, cells=cells | {"category": found})
    return row


def image_places(row: Row, name: str) -> list[str]:
    """Where the image of that name may lie, from the table's folder."""
    portable = name.replace("\\", "/")  # a path written on Windows
    places = [name, portable]
    if row.has("problem", "data_source"):  # Mini-o3's paths start with the folder that the table is in
        places += [portable.partition("/")[2], f"../{portable}"]
    if _is_realworld(row):
        places.append(f"imgs/{portable}")
    if row.has("qid"):  # Pixel-Reasoner's, unpacked or not
        folder = "videos" if is_video(row) else "images"
        inside = portable.removeprefix(f"{folder}/")
        places += [f"{folder}/{portable}", f"{folder}.zip/{portable}", f"{folder}.zip/{inside}"]
    if row.has("index", "image_path"):  # VLMEvalKit's, which may be absolute paths of another machine
        folder = f"images/{row.file.stem.removesuffix('_local')}"
        places.append(f"{folder}/{portable.rpartition(f'/{folder}/')[2]}")
    return [place for place in dict.fromkeys(places) if place]


def box_file(row: Row, image: str) -> str | None:
    """V*'s list of questions has no boxes. They are in a file beside each image."""
    return str(PurePosixPath(image).with_suffix(".json")) if _is_vstar_list(row) else None
