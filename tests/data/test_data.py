import csv
import io
import json
import tracemalloc
from base64 import b64encode
from collections import Counter
from dataclasses import replace

import layouts
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scripted import QUESTION, make_samples

from veg_rl import InputError
from veg_rl.data import fingerprint, formats, load_samples, shuffle_options, split_by_image
from veg_rl.images import Box
from veg_rl.nouns import Sample

ROW = {"id": "a", "image": "p.png", "question": "Café?", "options": ["Red", "Green"], "answer": "B"}


BARE = {"id": "b", "image": "p.png", "question": "Which colour?", "answer": "B"}
SHEET = [
    ["id", "image", "question", "A", "B", "C", "D", "answer", "boxes", "category"],
    ["007", "p.png", 'Café, or "bar";\nwhich?', "NA", "None", "1.50", "", "B", "[[1, 2, 30, 40]]", "sign"],
    ["8", "p.png", "What is the price?", "", "", "", "", "1.50", "", ""],
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("VEG_RL_CACHE", str(tmp_path / "cache"))
    Image.new("RGB", (100, 50)).save(tmp_path / "p.png")

    def write(*rows, encoding="utf-8", newline="\n", name="items.jsonl"):
        lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
        (tmp_path / name).write_bytes(newline.join(lines).encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, encoding, newline):
    rows = ROW, ROW | {"id": "b", "question": "One\u2028line"}
    clean = load_samples(write(*rows))
    assert load_samples(write("", rows[0], " ", rows[1], "", encoding=encoding, newline=newline)) == clean


@pytest.mark.parametrize(
    "answer", ["B", "b", "(b)", "B.", "Green", " green ", "B. Green", "Option B", ["\\boxed{B}"]]
)
def test_the_answer_is_a_letter_or_the_text(write, answer):
    assert load_samples(write(ROW | {"answer": answer}))[0].answer == "B"


def test_numbers_stay_as_written(write):
    line = '{"id": 7, "image": "p.png", "question": "?", "options": [1.50, 0, 1], "answer": 1,'
    line += ' "boxes": [1.5, 2, 9.2, 8], "answer_is": "text"}'
    (sample,) = load_samples(write(line))
    assert (sample.id, sample.question.options, sample.answer) == ("7", ("1.50", "0", "1"), "C")
    assert sample.boxes == (Box(1, 2, 10, 8),)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW, "the id 'a' is already used on line 1"),
        (ROW | {"image": "gone.png"}, r"the image .*gone\.png does not exist"),
        (ROW | {"image": "items.jsonl"}, "is not an image"),
        (ROW | {"answer": "C"}, "the answer 'C' is not among the options"),
        (ROW | {"answer": "A. Green"}, "is not among the options"),
        (ROW | {"answer": 1}, "the answer '1' is not among the options"),
        (ROW | {"options": ["Red", "Red"], "answer": "Red"}, "matches options A and B"),
        (ROW | {"options": "Red, Green"}, "`options` must be a list"),
        (ROW | {"options": ["Red", None]}, r"`options\[1\]` is missing"),
        (ROW | {"question": " "}, "`question` is missing"),
        (ROW | {"boxes": [[0, 0, 50, 100]]}, "inside the 100x50 image"),
        (ROW | {"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "in pixels"),
        (ROW | {"boxes": [[1, 2, 3]]}, "`boxes` must be"),
        ("{'id': 1}", "not valid JSON"),
        ("[1]", "not a JSON object"),
        (ROW | {"image": ["p.png", "", "p.png"]}, "is empty, and a later one is not"),
        (ROW | {"image": "https://example.invalid/p.png"}, "is a URL"),
        (ROW | {"image": "QUJD" * 300}, "the content of `image` is not an image"),
        (ROW | {"image": "QUJD" * 300 + "Q"}, "nor whole base64"),
        (ROW | {"index": 1, "image": "5"}, "nor the index of a row"),
        (ROW | {"Answer": "A"}, "two columns are called `answer`"),
        (ROW | {"answer": "", "label": "A"}, "`answer` is missing"),
        (ROW | {"question": "Which?\nA. Green\nB. Red"}, "in another order"),
        # None of these may pass for free text.
        (BARE, "the answer 'B' is an option's letter, but no options"),
        (BARE | {"answer": "(b)", "question": "Which? A - Red, B - Green"}, "no options were found"),
        (BARE | {"question": "Which is taller, (A) or (B)?"}, "no options were found"),
        (BARE | {"question": "Which?\n(A) Red\n(B) Green", "answer": "Blue"}, "is not among the options"),
        (BARE | {"optoins": "Red, Green", "answer": "Red"}, "`optoins` seems to hold options"),
        (BARE | {"option1": "Red", "option2": "Green", "answer": 2}, "`option1` seems to hold options"),
        (BARE | {"colours": ["Red", "Green"], "answer": "Red"}, "`colours` seems to hold options"),
        (BARE | {"B": "Red", "C": "Green", "answer": "Red"}, "an option B but no column A"),
        (BARE | {"A": "Red", "B": "", "C": "Green"}, "is not among the options"),
        (BARE | {"A": "x", "B": "", "C": "y", "D": "A and C", "answer": "D"}, "option B is empty"),
    ],
)
def test_a_bad_row_is_named_with_its_file_line_and_cause(write, row, cause):
    with pytest.raises(InputError, match=rf"items\.jsonl, line 3: .*{cause}"):
        load_samples(write(ROW, "", row))


def sheet(rows=SHEET, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def contents(samples):
    return [(s.id, s.question.text, s.question.options, s.answer, s.boxes, s.category) for s in samples]


SHEET_ITEMS = [
    ("007", 'Café, or "bar";\nwhich?', ("NA", "None", "1.50"), "B", (Box(1, 2, 30, 40),), "sign"),
    ("8", "What is the price?", (), "1.50", (), None),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "saved",
    [
        sheet(),
        sheet(delimiter="\t", lineterminator="\r", quoting=csv.QUOTE_ALL),
        "sep=;\n" + sheet(delimiter=";"),
        sheet([["Questions, with image and answer"], [], ["Question", "all"], *SHEET]),
        sheet([SHEET[0], [""] * 10, SHEET[1], [], SHEET[0], SHEET[2], [" "]]),
        sheet([[f" {name.swapcase()} " for name in SHEET[0]], *SHEET[1:]]),
        sheet([["", *row[::-1], ""] for row in SHEET]),
        sheet().replace(",A,B,C,D,", ",Option A,Option B,Option C,Option D,").replace(",B,", ",(b),"),
        sheet().replace("[[1, 2, 30, 40]]", "1, 2, 30, 40").replace("the price", "the\xa0price"),
    ],
)
def test_a_sheet_as_people_save_it_reads_like_a_clean_one(write, saved, encoding):
    named = encoding if encoding == "cp1252" else None  # the others say what they are
    path = write(saved, encoding=encoding, name="items.CSV")
    assert contents(load_samples(path, encoding=named)) == SHEET_ITEMS


@pytest.mark.parametrize("name", ["items.json", "items.jsonl", "items.tsv", "items.parquet"])
def test_every_format_gives_the_same_items_whatever_the_file_is_called(write, tmp_path, name):
    path = layouts.table(tmp_path / name, [dict(zip(SHEET[0], row, strict=True)) for row in SHEET[1:]])
    assert contents(load_samples(tmp_path)) == contents(load_samples(path)) == SHEET_ITEMS
    assert contents(load_samples(path.rename(tmp_path / "items.txt"))) == SHEET_ITEMS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "image,question,answer,category\np.png,Red, or not?,yes,", "line 2: 5 cells under 4"),
        (
            "a.csv",
            'image,question,answer\np.png,"One\ntwo",yes\n\np.png,"OPEN" or not?,yes',
            "line 5: a stray",
        ),
        ("a.csv", "Title\nimage,qestion,answer\np.png,Why?,yes", "line 2: no column `question`"),
        ("a.csv", "image,question,answer\n", "holds no items"),
        ("a.csv", "", "holds no items"),
        ("a.json", json.dumps([ROW], indent=1)[:-1], "the array never ends"),
        ("a.parquet", "PAR1", "as Parquet"),
        ("a.zip", "PK", "not a zip file"),
        ("a.xlsx", "PK", "save the sheet as CSV"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(write, name, content, cause):
    with pytest.raises(InputError, match=rf"{name}.*{cause}"):
        load_samples(write(content, name=name))


@pytest.mark.parametrize(
    ("question", "encoding"), [("Что это?", "cp1251"), ("这是什么?", "gbk"), ("これは?", "shift_jis")]
)
def test_an_encoding_that_is_not_western_is_refused_not_garbled(write, question, encoding):
    with pytest.raises(InputError, match="line 1: not UTF-8"):
        load_samples(write(ROW | {"question": question}, encoding=encoding))


@given(
    st.lists(
        st.dictionaries(st.sampled_from("xyz"), st.text() | st.lists(st.none() | st.booleans())), max_size=5
    ),
    st.sampled_from([None, 2]),
    st.booleans(),
    st.integers(16, 60),
)
def test_json_reads_alike_wherever_its_pieces_end(write, monkeypatch, rows, indent, as_array, piece):
    monkeypatch.setattr(formats, "_PIECE", piece)
    path = write(*(json.dumps(value, indent=indent) for value in ([rows] if as_array else rows)))
    assert [row.cells for row in formats.read_rows(path)] == rows


def test_json_may_have_comments_and_last_commas(write):
    clean = load_samples(write(ROW | {"question": "a,}"}))
    edited = json.dumps(ROW | {"question": "a,}"}).replace('"]', '", ]').replace('"B"}', '"B",\n}')
    assert load_samples(write("```json", "// Mine", "[", edited + ",", "]", "```")) == clean


def test_json_may_wrap_its_list(write):
    assert load_samples(write({"version": 1, "data": [ROW]})) == load_samples(write(ROW))


@pytest.mark.parametrize(
    "row",
    [
        {"question": "<image>\nWhich colour?\n(A) Red\n(B) Green\nAnswer with the letter only."},
        {"question": "Which colour? (A) Red (B) Green Answer with the option's letter.", "answer": "green"},
        {"question": "Which colour?\nOptions:\na) Red\nb) Green\nPut it in \\boxed{}."},
        {"question": "Which colour? Please select the correct answer from the options.\nA: Red\nB: Green"},
        {"question": "Which colour? A. Red B. Green", "options": []},
        {"question": "Which colour?\nA. Red\nB. Green", "options": ["Red", "Green"]},
        {
            "question": "Which colour? Respond with one letter.\nThe best answer is:",
            "choices": ["A. Red", "B. Green"],
        },
        {"options": ["(B) Green", "(A) Red"]},
        {"options": {"B": "Green", "A": "Red"}},
        {"options": "['Red', \"Green\"]"},
        {"options": "A. Red\nB. Green"},
        {"A": "Red", "B": None, "C": "Green", "answer": "C"},
    ],
)
def test_options_are_found_wherever_they_are_written_and_leave_the_question(write, row):
    (sample,) = load_samples(write(BARE | row))
    assert (sample.question.text, sample.question.options, sample.answer) == (
        "Which colour?",
        ("Red", "Green"),
        "B",
    )


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Select the option that is ticked.", "options": ["A. Lincoln", "Gate (B)", "J. Smith"]},
        {"question": "Which holds?\nA. It is red\nB. It is round", "options": ["A only", "B only"]},
        {"question": "See the panels. (A) is day and (B) is night. How many cars?", "answer": "5"},
        {"question": "What is written? Answer in one word.", "answer": "A cat", "locations": "Rome"},
        {"question": "Which letter is on the door?", "options": []},
    ],
)
def test_what_only_looks_like_an_option_or_an_instruction_stays(write, row):
    row = BARE | row
    (sample,) = load_samples(write(row))
    assert (sample.question.text, sample.answer) == (row["question"], row["answer"])
    assert list(sample.question.options) == row.get("options", [])


@given(
    st.lists(
        st.from_regex(r"[a-z0-9]{2,6}( \([a-z]{2,4}\)|,[0-9]|\.5)?", fullmatch=True), min_size=2, max_size=6
    ),
    st.sampled_from(["({}) {}", "{}. {}", "{}) {}", "{}: {}"]),
    st.sampled_from(["\n", " "]),
)
def test_options_come_back_out_of_a_prompt(write, options, form, between):
    prompt = between.join(["Is plan B shown?", *map(form.format, "ABCDEF", options), layouts.INSTRUCTION])
    question = load_samples(write(BARE | {"question": prompt}))[0].question
    assert (question.text, list(question.options)) == ("Is plan B shown?", options)


def test_a_hint_goes_before_the_question(write):
    assert load_samples(write(ROW | {"hint": "Look left."}))[0].question.text == "Look left.\nCafé?"


def test_an_absent_id_depends_on_the_item_and_not_on_its_place(write):
    one, two = ROW | {"id": None}, ROW | {"id": "", "question": "Tea?"}
    first, second, again = (sample.id for sample in load_samples(write(one, two, one)))
    assert [sample.id for sample in load_samples(write(two, one))] == [second, first]
    assert again == f"{first}-2"


def test_an_image_is_the_same_as_a_path_or_embedded(write, tmp_path):
    encoded = b64encode((tmp_path / "p.png").read_bytes()).decode()
    cells = (
        "p.png",
        ".\\p.png",
        ["p.png"],
        {"path": "p.png"},
        encoded.rstrip("="),
        f"data:image/png;base64,{encoded}",
    )
    samples = load_samples(write(*(ROW | {"id": n, "image": cell} for n, cell in enumerate(cells))))
    assert len({sample.question.photo.digest for sample in samples}) == 1
    elsewhere = layouts.table(tmp_path / "tables/items.jsonl", [ROW | {"id": 0}])
    assert load_samples(elsewhere, image_root=tmp_path) == samples[:1]


def test_a_cache_that_cannot_be_written_is_named(write, tmp_path, monkeypatch):
    monkeypatch.setenv("VEG_RL_CACHE", str(tmp_path / "p.png"))
    with pytest.raises(InputError, match=r"line 1: cannot write to the image cache .*set VEG_RL_CACHE"):
        load_samples(write(ROW | {"image": layouts.encoded(layouts.ITEMS[0])}))


def test_a_class_label_is_read_by_its_name(write, tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([BARE | {"answer": 1}])
    rows.cast_column("answer", datasets.ClassLabel(names=["red", "green"])).to_parquet(tmp_path / "a.parquet")
    assert load_samples(tmp_path / "a.parquet")[0].answer == "green"


@pytest.mark.parametrize("name", ["big.tsv", "big.jsonl", "big.json"])
def test_embedded_images_are_held_one_at_a_time(write, tmp_path, name):
    image = (tmp_path / "p.png").read_bytes()
    rows = [ROW | {"id": n, "image": b64encode(image + bytes([n]) * 100_000).decode()} for n in range(100)]
    path = layouts.table(tmp_path / name, [row | {"options": json.dumps(row["options"])} for row in rows])
    load_samples(path, limit=1)  # imports are not counted
    tracemalloc.start()
    samples = load_samples(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len({sample.question.photo for sample in samples}) == 100
    assert peak < path.stat().st_size / 4


def test_rows_past_the_limit_are_not_read(write):
    assert len(load_samples(write(ROW, "{broken"), limit=1)) == 1


def item(options, answer="A", name="a"):
    return Sample(name, replace(QUESTION, options=tuple(options)), answer)


@given(st.lists(st.text(min_size=1), min_size=2, max_size=8, unique=True), st.integers(0, 99), st.data())
def test_a_shuffle_keeps_the_options_and_the_gold_one(options, seed, data):
    sample = item(options, data.draw(st.sampled_from("ABCDEFGH"[: len(options)])))
    shuffled = shuffle_options(sample, seed)
    assert sorted(shuffled.question.options) == sorted(options)
    assert shuffled.question.options[shuffled.gold] == options[sample.gold]
    assert shuffled == shuffle_options(sample, seed)


def test_a_shuffle_spreads_a_gold_option_that_was_always_first():
    options = ["above", "The cup is below the shelf", "Gate A", "none"]
    letters = Counter(shuffle_options(item(options, name=str(n)), 0).answer for n in range(2000))
    assert all(430 < letters[letter] < 570 for letter in "ABCD")
    free = item([], "OPEN")
    assert shuffle_options(free, 0) == free


@pytest.mark.parametrize(
    ("options", "movable"),
    [
        (["x", "y", "z", "None of the above"], [{0, 1, 2}]),
        (["x", "y", "z", "None of these."], [{0, 1, 2}]),
        (["x", "y", "z", "All the above answers are wrong."], [{0, 1, 2}]),
        (["w", "x", "Both of the above", "y", "z"], [{0, 1}, {3, 4}]),
        (["w", "x", "y", "z", "Both (A) and (C)"], [{1, 3}]),
        (["x", "y", "Both A and B", "Neither A nor B"], []),
        (["A", "B", "C"], []),
    ],
)
def test_an_option_that_refers_to_others_keeps_its_meaning(options, movable):
    orders = [shuffle_options(item(options), seed).question.options for seed in range(60)]
    for place in range(len(options)):
        group = next((group for group in movable if place in group), {place})
        assert {options.index(order[place]) for order in orders} == group


def test_a_split_keeps_each_image_on_one_side(tmp_path):
    firsts = make_samples(tmp_path, ["uses"] * 10)
    samples = firsts + [replace(sample, id=f"{sample.id}-again") for sample in firsts]
    train, held_out = split_by_image(samples, 0.3, seed=0)
    assert (len(train), len(held_out)) == (14, 6)
    assert not {s.question.photo for s in train} & {s.question.photo for s in held_out}
    assert fingerprint(split_by_image(samples[::-1], 0.3, seed=0)[1]) == fingerprint(held_out)
