"""The published training layouts, on invented rows, and the columns that reward functions get."""

import json
import tracemalloc
from dataclasses import replace

import layouts
import pytest
from layouts import ITEMS, TOOL_FORMAT, table, verl_row
from scripted import Planted, small_dialect, write_items
from test_benchmarks import cache, files, mirror, seen  # noqa: F401

from veg_rl import InputError
from veg_rl.audit import run_audit
from veg_rl.data import benchmark_of, fingerprint, hub, load_samples

PLANTED = [(i.shade, i.question, [], i.right) for i in ITEMS[:2]] + [
    (ITEMS[2].shade, ITEMS[2].question, ITEMS[2].options(2), "C")
]
KETTLE = ITEMS[0].question


def asked(samples):
    return [seen(sample)[:4] for sample in samples]


def pixel_reasoner(folder):
    layouts.pixel_reasoner(folder)
    for number, item in enumerate(reversed(ITEMS[1:]), 1):
        layouts.put(folder / f"videos/0/{number}.jpg", layouts.jpeg(item))
    layouts.zipped(folder / "videos")
    return folder


def one(tmp_path, message, gold="red", **cells):
    row = verl_row(ITEMS[0], message, gold) | cells
    (sample,) = load_samples(table(tmp_path / "rows.parquet", [row]))
    return sample.question.text, sample.question.options, sample.answer


@pytest.mark.parametrize("write", [layouts.deepeyes, layouts.mini_o3])
def test_a_training_set_gives_the_planted_items_and_is_no_benchmark(write, tmp_path):
    samples = load_samples(write(tmp_path))
    assert asked(samples) == PLANTED and benchmark_of(tmp_path) is None
    assert load_samples(tmp_path, limit=2) == samples[:2]


def test_pixel_reasoner_gives_its_videos_if_the_copy_has_them(tmp_path, caplog):
    clip, pair, *rest = load_samples(pixel_reasoner(tmp_path))
    a, b, c = (sample.question.photo.digest for sample in rest)
    assert asked(rest) == PLANTED and benchmark_of(tmp_path) is None and not caplog.text
    assert ([photo.digest for photo in clip.question.photos], clip.question.video) == ([c, b], True)
    assert ([photo.digest for photo in pair.question.photos], pair.question.video) == ([a, b], False)
    (tmp_path / "videos.zip").unlink()
    assert load_samples(tmp_path) == [pair, *rest]
    assert "1 row left out for a video whose frames are not in this copy" in caplog.text
    layouts.put(tmp_path / "videos/0/1.jpg", layouts.jpeg(ITEMS[0]))
    with pytest.raises(InputError, match=r"row 1: the image .*2\.jpg does not exist"):
        load_samples(tmp_path)


def test_a_training_row_loses_boxes_that_name_no_image(tmp_path, caplog):
    row = verl_row(ITEMS[0], f"<image><image>{KETTLE}", "red") | {"boxes": [[1, 2, 30, 40]]}
    (sample,) = load_samples(table(tmp_path / "rows.parquet", [row | {"images": row["images"] * 2}]))
    assert (sample.question.text, len(sample.question.photos), sample.boxes) == (KETTLE, 2, ())
    assert "1 row with boxes dropped" in caplog.text


@pytest.mark.parametrize("patterns", [2000, 0])
def test_a_training_set_comes_from_the_hub_in_parts(mirror, monkeypatch, patterns):  # noqa: F811
    monkeypatch.setattr(hub, "_MOST_PATTERNS", patterns)
    pixel_reasoner(mirror.remote / "TIGER-Lab/PixelReasoner-RL-Data")
    layouts.deepeyes(mirror.remote / "ChenShawn/DeepEyes-Datasets-47k")
    layouts.mini_o3(mirror.remote / "Mini-o3")
    assert load_samples("TIGER-Lab/PixelReasoner-RL-Data", limit=1)[0].question.video
    assert files(mirror.local / "TIGER-Lab/PixelReasoner-RL-Data") == ["release.parquet", "videos.zip"]
    assert asked(load_samples("TIGER-Lab/PixelReasoner-RL-Data")[2:]) == PLANTED
    assert asked(load_samples("ChenShawn/DeepEyes-Datasets-47k:train")) == PLANTED
    assert (
        asked(load_samples("Mini-o3/DeepEyes_train_4K") + load_samples("Mini-o3/VisualProbe_train"))
        == PLANTED
    )


@pytest.mark.parametrize(
    ("message", "question"),
    [
        (f"<image>\nQuestion: {KETTLE}\n{TOOL_FORMAT}", KETTLE),
        (f"<image>{KETTLE} Please reason in steps, and end with \\boxed{{}}.", KETTLE),
        (f"<image>{KETTLE}\n\nGuidelines: Crop if need be. Box the result, as in \\boxed{{}}.", KETTLE),
        (f"<image>{KETTLE}\nWrap it in <answer></answer>.", KETTLE),  # known by the bare question
        ([{"type": "image", "text": None}, {"type": "text", "text": KETTLE + TOOL_FORMAT}], KETTLE),
        (f"It is noon.\nQuestion: {KETTLE}{TOOL_FORMAT}", f"It is noon.\nQuestion: {KETTLE}"),
        (f"Please find x. Give it in degrees.{TOOL_FORMAT}", "Please find x. Give it in degrees."),
    ],
)
def test_instructions_to_the_model_leave_the_question_and_nothing_else_does(tmp_path, message, question):
    assert one(tmp_path, "", prompt=[{"role": "user", "content": message}]) == (question, (), "red")


@pytest.mark.parametrize(
    "options",
    [
        "\nA. A) blue\nB. B) red",
        " Choices: (A) blue (B) red Let's think, and end with \\boxed{}.",
        "\nPut your letter in \\boxed{}.\nA: blue\nB: red",
    ],
)
@pytest.mark.parametrize("gold", ["B", "red", "\\boxed{B}"])
def test_multiple_choice_in_a_question_becomes_options(tmp_path, options, gold):
    assert one(tmp_path, KETTLE + options + TOOL_FORMAT, gold) == (KETTLE, ("blue", "red"), "B")


@pytest.mark.parametrize(
    ("question", "gold"), [("Which?\nA. blue\nB. red", "A and B"), ("Which point is highest?", "B")]
)
def test_an_unclear_choice_stays_as_written_and_is_counted(tmp_path, caplog, question, gold):
    assert one(tmp_path, question, gold) == (question, (), gold)
    assert "1 row kept as free text" in caplog.text


@pytest.mark.parametrize(
    ("gold", "answers"),
    [
        (["\\boxed{['12%', \"12 percent\"]}"], ("12%", "12 percent")),
        (["\\boxed{12%}", "\\boxed{12}"], ("12%", "12")),
        (["\\boxed{['12%']}"], ("12%",)),
        (["\\boxed{[0, 1]}"], ("[0, 1]",)),
    ],
)
def test_several_accepted_answers_are_all_kept(tmp_path, gold, answers):
    assert one(tmp_path, KETTLE, gold)[2] == answers[0]
    assert load_samples(tmp_path / "rows.parquet")[0].answers == answers


def test_every_row_that_is_left_out_is_counted_with_its_reason_and_first_place(tmp_path, caplog):
    good = verl_row(ITEMS[0], KETTLE, "red") | {"images": [layouts.encoded(ITEMS[0])]}
    chat = [*good["prompt"], {"role": "assistant", "content": "Hm."}]
    tangled = [{"role": "user", "content": f"{KETTLE}\nA. blue\nB. red\nUse <answer></answer>."}]
    rows = [
        {key: value for key, value in good.items() if key != "images"},
        good | {"images": []},
        good | {"images": [], "videos": [{"video": "clip.mp4"}]},
        good | {"videos": ["clip.mp4"]},
        good | {"prompt": chat},
        good | {"prompt": tangled},
        good | {"reward_model": {"ground_truth": " "}},
        good | {"prompt": [{"role": "user", "content": "<image>"}]},
    ]
    path = table(tmp_path / "rows.jsonl", [*rows, good, good])
    first, second = load_samples(path)
    assert second.id == f"{first.id}-2"
    (warning,) = caplog.messages
    assert f"gave 2 items: 2 rows left out for no image (first: {path}, line 1); 1 row" in warning
    reasons = (
        "a video file",
        "images or videos",
        "a conversation",
        "instructions",
        "no answer",
        "no question",
    )
    for line, (reason, said) in enumerate(zip(reasons, warning.split("; ")[1:], strict=True), 3):
        assert said.startswith(f"1 row left out for {reason}") and f"line {line})" in said
    with pytest.raises(InputError, match="holds no items; 2 rows left out for no image"):
        load_samples(table(path, rows))


def test_a_role_is_read_as_people_type_it_and_an_unknown_one_is_named(tmp_path):
    prompt = [{"role": "System ", "content": "Be brief."}, {"role": "USER", "content": KETTLE}]
    assert one(tmp_path, "", prompt=prompt)[0] == KETTLE
    with pytest.raises(InputError, match="row 1: `prompt` has a message with the unknown role 'usr'"):
        one(tmp_path, "", prompt=[{"role": "usr", "content": KETTLE}])


def test_a_missing_image_and_a_benchmarks_odd_row_are_still_errors(tmp_path):
    (layouts.pixel_reasoner(tmp_path) / "images.zip").unlink()
    with pytest.raises(InputError, match=r"release\.parquet, row 2: the image .* does not exist"):
        load_samples(tmp_path)
    with pytest.raises(InputError, match=r"row 1: the image .* does not exist"):
        load_samples((tmp_path / "release.parquet").rename(tmp_path / "vstar.parquet"))


def test_other_columns_keep_their_names_and_types_and_are_no_part_of_the_item(tmp_path):
    path = write_items(tmp_path, ["uses"])
    (plain,) = load_samples(path)
    extra = {"myWeight": 1.5, "Meta": {"n": [1, None], "code": "007"}, "data_source": "mine"}
    (sample,) = load_samples(table(path, [json.loads(path.read_text()) | extra | {"category": None}]))
    assert (plain.columns, sample.columns) == ({}, extra)
    assert (sample, hash(sample), fingerprint([sample])) == (plain, hash(plain), fingerprint([plain]))
    run_audit(
        Planted(), [replace(sample, columns={"secret": object()})], tmp_path / "run", dialect=small_dialect()
    )
    assert "secret" not in (tmp_path / "run/records.jsonl").read_text()


def test_a_deepeyes_row_keeps_neither_its_prompt_nor_its_image_in_the_columns(tmp_path):
    columns = load_samples(layouts.deepeyes(tmp_path))[0].columns
    assert list(columns) == ["data_source", "ability", "env_name", "reward_model", "extra_info"]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_large_cells_are_not_kept_and_one_warning_says_so(tmp_path, caplog, name):
    row = json.loads(write_items(tmp_path, ["uses"]).read_text())
    mask = "x" * 100_000 if name.endswith("jsonl") else {"bytes": b"x"}
    path = table(tmp_path / name, [row | {"id": n, "mask": mask, "n": n} for n in range(50)])
    load_samples(path, limit=1)  # imports are not counted
    caplog.clear()
    tracemalloc.start()
    samples = load_samples(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [sample.columns for sample in samples] == [{"n": n} for n in range(50)] and peak < 2_500_000
    (warning,) = caplog.messages
    assert "`mask` holds bytes or over 16384 characters" in warning
