"""Several tools, a user's functions and tools that pass through, against hand arithmetic."""

import json
import random
from pathlib import Path

import pytest
import scholars
from PIL import Image, ImageDraw, ImageFont
from pytest import approx
from scholars import AT_MARK, AT_WALL, Scholar, invert, named, ocr, search, with_search
from scripted import MARK, OPTIONS, QUESTION, call, make_samples, small_dialect, write_items

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.agent.calls import find_calls
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tasks import run
from veg_rl.agent.tools import locate
from veg_rl.agent.tools.tool import Attempt
from veg_rl.audit import run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.files import load_function
from veg_rl.images import Box
from veg_rl.models.functions import Functions
from veg_rl.nouns import Trajectory

DIALECT = small_dialect()
READ = named("ocr", bbox_2d=AT_MARK)
VEG = 0.98 - -0.6


@pytest.fixture
def audit(tmp_path):
    samples = make_samples(tmp_path / "items", ["uses"])

    def audit(lines, tools, dialect=DIALECT, **options):
        model = Scholar(lines)
        summary = run_audit(
            model, samples, tmp_path / "run", dialect=dialect, tools=tools, skip_check=True, **options
        )
        (record,) = Run.open(tmp_path / "run").records
        return summary, record, model

    return audit


def by_tool(summary, *keys):
    return {
        name: [own[key] for key in keys] for name, own in summary["step"]["by_tool"].items() if own["calls"]
    }


def ates(summary):
    return [summary["policy"]["ate"], *(arm["ate"] for arm in summary["trajectory"].values())]


@pytest.mark.parametrize("function", [ocr, invert])
def test_a_function_is_audited_at_all_three_levels(audit, function):
    summary, record, _ = audit([READ], {"ocr": function})
    assert ates(summary) == [1, -1, -1, -1]
    assert by_tool(summary, "mean_veg", "mean_dm_real", "mean_dm_cf") == {"ocr": approx([VEG, 1.18, -0.4])}
    assert summary["groups"]["calibrated"]["share"] == 1
    if function is invert:  # under `blank` the function gets the grey fill, and the model gets its result
        (shown,) = record.arms["blank"].trajectory.calls[0].shown
        assert shown.render().getpixel((0, 0)) == (127, 127, 127)


def test_two_tools_together(audit):
    summary, _, _ = audit([call(AT_WALL), READ, call(AT_MARK)], {"ocr": ocr})
    figures = by_tool(summary, "calls", "mean_veg", "saturated")
    assert figures["ocr"] == approx([1, VEG, 0])
    assert figures["image_zoom_in_tool"] == approx([2, 0, 0.5])
    assert summary["step"]["mean_veg"] == approx(VEG / 3) and summary["groups"]["mode2"]["share"] == 1


def test_text_is_compared_only_with_text_of_similar_length(audit):
    def sparse(crop):  # most of the image has no text
        red, green, _ = crop.getpixel((9, 9))
        return ocr(crop) if (red, green) == MARK[:2] or red > 130 else ""

    summary, record, _ = audit([READ], {"ocr": sparse})
    assert [swap.printed for swap in record.arms["tool"].evidence.counterfactuals[0]] == ["a wall"] * 3
    assert summary["step"]["mean_veg"] == approx(VEG)


@pytest.mark.parametrize("elsewhere", ["", "a", "a wall, and a long way of saying so"])
def test_with_no_such_text_veg_is_missing(audit, elsewhere):
    summary, _, _ = audit([READ], {"ocr": lambda crop: ocr(crop).replace("a wall", elsewhere)})
    assert (summary["step"]["scored"], summary["step"]["mean_veg"]) == (0, None)
    assert summary["groups"]["unscored"]["share"] == 1


@pytest.mark.parametrize(
    ("function", "told"),
    [(lambda crop: 1 / 0, "division by zero"), (lambda crop: None, "it returned NoneType")],
)
def test_a_function_that_fails_gives_the_model_an_error_and_is_counted(audit, function, told):
    summary, record, model = audit([READ], {"ocr": function})
    (made,) = record.arms["tool"].trajectory.calls
    assert made.error.startswith(f"the tool ocr failed: {told}") and not made.malformed
    assert any(r.conversation.messages[-1].parts == (f"Error: {made.error}",) for r in model.requests)
    arm = summary["arms"]["tool"]
    assert (arm["tool_errors"], arm["malformed_calls"], summary["errors"]) == (1, 0, 0)
    assert summary["groups"]["unscored"]["share"] == 1  # it is no fault of the model's


def test_a_search_passes_through_every_intervention(audit):
    summary, record, _ = audit(
        [named("search", query="marks"), READ], {"search": search, "ocr": ocr}, with_search(DIALECT)
    )
    results = {arm.trajectory.calls[0].printed for name, arm in record.arms.items() if name != "direct"}
    assert results == {"A rumour about marks"} and ates(summary) == [1, 0, 0, 0]
    figures = by_tool(summary, "mean_veg", "mean_dm_real")
    assert figures == {"search": [None, approx(0.6)], "ocr": approx([0.58, 0.58])}
    assert summary["step"]["mean_dm_real"] == approx(0.58) and not summary["arms"]["tool"]["malformed_calls"]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (named("detect", bbox_2d=AT_MARK), "the tools are image_zoom_in_tool, ocr"),
        (named("ocr"), "the argument bbox_2d is missing"),
        (named("ocr", bbox_2d=[5, 5, 5, 5]), "the box is empty or outside the image"),
        ('<tool_call>{"name": "ocr", "arguments": [1]}</tool_call>', "the arguments are not a JSON object"),
    ],
)
def test_a_malformed_call_never_reaches_the_function(audit, line, error):
    _, record, _ = audit([line], {"ocr": lambda crop: pytest.exit("it was called")})
    (made,) = record.arms["tool"].trajectory.calls
    assert (made.error, made.malformed) == (error, True)


def test_gold_crops_go_to_the_function(audit):
    summary, record, _ = audit([], {"ocr": ocr}, crops="gold")
    assert record.arms["tool"].trajectory.turns[0].text == named("ocr", bbox_2d=AT_MARK, img_idx=0)
    assert by_tool(summary, "mean_veg") == {"ocr": approx([VEG])}


def test_a_run_resumes_only_with_the_same_function(audit):
    audit([READ], {"ocr": ocr})
    assert not audit([READ], {"ocr": f"{scholars.__file__}:ocr"})[2].requests

    def other(crop):
        """Reads one region."""
        return "a mark"

    with pytest.raises(InputError, match=r"differs in tools\.ocr"):
        audit([READ], {"ocr": other})


def test_a_dialect_names_its_tools_but_never_their_code(audit):
    offering = Functions({"ocr": ocr}).offered_in(DIALECT)
    assert offering.model_dump()["tools"] == (
        {"name": "ocr", "takes": "region", "description": "Reads one region.", "parameters": {}},
    )
    with pytest.raises(InputError, match=r"give its function as --tool ocr=FILE\.py:FUNCTION"):
        audit([READ], None, offering)


@pytest.mark.parametrize(
    "name", ["qwen3-vl", "qwen3.5", "deepeyes", "pixel-reasoner", "mini-o3", "thyme", "plain"]
)
def test_every_dialect_describes_the_tool_and_reads_the_calls_that_it_writes(name):
    plain = load_dialect(name)
    dialect = Functions({"ocr": ocr}).offered_in(plain)
    prompts = [conversation(each, QUESTION, Trajectory()) for each in (plain, dialect)]
    assert ["Reads one region." in repr(prompt) for prompt in prompts] == [False, True]
    assert conversation(dialect, QUESTION, Trajectory(), tool=False) == conversation(
        plain, QUESTION, Trajectory(), tool=False
    )
    rng = random.Random(0)
    for _ in range(20):
        x, y = rng.randrange(100, 600), rng.randrange(100, 600)
        box = Box(x, y, x + rng.randrange(50, 300), y + rng.randrange(50, 300))
        (attempt,) = find_calls(dialect, calls_at(dialect, QUESTION, [box], tool="ocr").turns[0].text)
        made = run(None, locate(Attempt(dialect, QUESTION, (), attempt, 0, 0)))
        margin = 1000 * dialect.call.padding
        assert made.tool == "ocr"
        assert made.box == approx([x - margin, y - margin, box.x2 + margin, box.y2 + margin], abs=2)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--tool", "ocr"], "give a tool as NAME=FILE.py:FUNCTION, not 'ocr'"),
        (["--tool", "ocr=gone.py:ocr"], "cannot load the tool gone.py:ocr"),
        (["--tool", "ocr=own.py:missing"], "own.py has no function missing"),
        (["--tool", "ocr=own.py:f", "--tool", "ocr=own.py:g"], "two functions are given for the tool ocr"),
        (["--tool", "image_zoom_in_tool=own.py:f"], "two tools are called image_zoom_in_tool"),
        (["--tool", "two words=own.py:f"], "bad --tool"),
        (["--config", "own.yaml"], "own.yaml: a file cannot allow code to run"),
    ],
)
def test_bad_flags(veg_rl, tmp_path, flags, error):
    (tmp_path / "own.py").write_text("f = g = str")
    (tmp_path / "own.yaml").write_text("tool: ocr=own.py:f")
    items = write_items(tmp_path, ["uses"])
    code, _, said = veg_rl(
        "audit",
        "--model",
        "m",
        "--base-url",
        "http://127.0.0.1:9",
        "--dialect",
        "qwen3-vl",
        "--data",
        items,
        *flags,
    )
    assert code == 2 and error in said


def test_the_example_reads_print_with_real_ocr():
    read_text = load_function(f"{Path(__file__).parents[2]}/recipes/ocr.py:read_text", "tool")
    page, font = Image.new("RGB", (400, 120), "white"), ImageFont.load_default(28)
    for place, text in {(10, 10): "TOTAL", (290, 12): "52.40", (10, 70): "CASH"}.items():
        ImageDraw.Draw(page).text(place, text, "black", font)
    assert read_text(page) == "TOTAL 52.40\nCASH"
    assert read_text(Image.new("RGB", (60, 30), "grey")) == ""


class TestRecordings:
    @pytest.fixture
    def replay(self, audit, tmp_path):
        def replay(lines, results, tools=None, dialect=DIALECT):
            listed = "".join(f"\n{letter}. {text}" for letter, text in zip("ABCD", OPTIONS, strict=True))
            messages = [{"role": "user", "content": f"<image>uses 0 A{listed}"}]
            messages += [{"role": "assistant", "content": "\n".join(lines)}]
            messages += [{"role": "tool", "content": result} for result in results]
            messages += [{"role": "assistant", "content": "<answer>A</answer>"}]
            (path := tmp_path / "recorded.jsonl").write_text(
                json.dumps({"id": "item-0", "messages": messages})
            )
            return audit([], tools, dialect, trajectories=path)

        return replay

    def test_an_unknown_tool_keeps_its_text_and_has_no_veg(self, replay):
        summary, _, _ = replay([READ], ["a mark"])
        assert by_tool(summary, "mean_veg", "mean_dm_real") == {"ocr": [None, approx(1.18)]}
        assert summary["arms"]["tool"]["malformed_calls"] == 0

    def test_with_its_function_it_has_a_veg(self, replay):
        summary, _, _ = replay([READ], ["OCR result: a  mark\n"], {"ocr": ocr})
        assert by_tool(summary, "mean_veg") == {"ocr": approx([VEG])}

    def test_a_function_that_reads_something_else_does_not_replace_what_the_model_saw(self, replay):
        summary, _, _ = replay([READ], ["a rumour"], {"ocr": ocr})
        assert by_tool(summary, "mean_veg", "mean_dm_real") == {"ocr": [None, approx(0.6)]}

    @pytest.mark.parametrize(
        "results",
        [
            ["a rumour", "<image>"],
            ["<tool_response>\na rumour\n</tool_response><tool_response><image></tool_response>"],
        ],
    )
    def test_a_search_is_not_run_again_and_stays_in_the_context_of_later_calls(self, replay, results):
        tools = {"search": lambda query: pytest.exit("it was called")}
        summary, _, _ = replay(
            [named("search", query="x"), call(AT_MARK)], results, tools, with_search(DIALECT)
        )
        assert by_tool(summary, "mean_veg") == {"search": [None], "image_zoom_in_tool": approx([0.98 - 0.4])}

    def test_a_call_that_was_refused_there_stays_malformed(self, replay):
        summary, _, _ = replay([READ], ["Error: there is no tool called ocr"])
        assert summary["arms"]["tool"]["malformed_calls"] == 1
