"""The pages in a real browser, and the exports."""

import csv
import io
import itertools
import json
import math
import os
import re
import shutil
import subprocess
import xml.etree.ElementTree as ET
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import unquote

import pytest
from axe_playwright_python.sync_playwright import Axe
from hypothesis import example as for_example
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import expect, sync_playwright
from pytest import approx
from scholars import AT_MARK, Scholar, invert, named, ocr, with_search
from scripted import (
    FAIRLY_SURE,
    HABITS,
    HUNCH,
    KINDS,
    WRONG,
    Habit,
    Planted,
    call,
    make_samples,
    small_dialect,
)
from test_audit import audit
from test_compare import STOPS
from test_tool_figures import images

from veg_rl.audit import compare, export, records_frame, report, run_audit
from veg_rl.audit.figures.stats import Estimate
from veg_rl.audit.render.pages.examples import example, rollout, written
from veg_rl.audit.render.pages.pictures import pictures
from veg_rl.audit.render.pages.writing import _views_in
from veg_rl.audit.render.table_formats import as_csv, as_latex, as_markdown
from veg_rl.audit.render.tables import GAP, POINTS, Table, percent
from veg_rl.audit.store.folder import Run
from veg_rl.protocol import Completion, Scores

PLOTS = True
PHONE = 390
ATTACK = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--pictures-->"
COLOUR = """async (image) => { await image.decode();
    const c = new OffscreenCanvas(9, 9).getContext('2d');
    c.drawImage(image, 0, 0); return [...c.getImageData(4, 4, 1, 1).data].slice(0, 3) }"""

# Follows each link in the tables, and returns what the viewer then says, by "table / row / column".
FOLLOW = """async () => { const found = {};
    for (const link of document.querySelectorAll('td a')) {
        const title = link.closest('details, section').querySelector('summary, h2').textContent;
        const row = [...link.closest('tr').querySelectorAll('th')].map((cell) => cell.textContent);
        history.replaceState('seen', '', link.getAttribute('href'));
        dispatchEvent(new Event('hashchange'));
        const key = [title, ...row, link.parentElement.dataset.column].join(' / ');
        found[key] = document.querySelector('#status').textContent; }
    return found }"""
# The text of what does not lie wholly within the nearest `around`.
OUTSIDE = """(all, around) => all.filter((each) => {
    const [own, room] = [each, each.closest(around)].map((element) => element.getBoundingClientRect());
    return own.left < room.left - 1 || own.right > room.right + 1 || own.top < room.top - 1
        || own.bottom > room.bottom + 1 || each.scrollWidth > each.clientWidth + 1
    }).map((each) => each.textContent)"""
LONG_ID = "a/very/long/path/" * 6


class Talkative(Planted):
    def _speak(self, conversation):
        said = super()._speak(conversation).text
        return Completion(said if conversation.messages[-1].role == "assistant" else ATTACK + said)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    def hostile(index, sample):
        question = replace(sample.question, text=f"{sample.question.text} {ATTACK}", options=(ATTACK, *"xyz"))
        return replace(
            sample, id=f"{index}&{ATTACK}", question=question, category=["even", ATTACK][index % 2]
        )

    return [hostile(*pair) for pair in enumerate(make_samples(tmp_path_factory.mktemp("items"), KINDS))]


@pytest.fixture(scope="module")
def run(samples, tmp_path_factory):
    audit(Talkative(name=ATTACK), samples, folder := tmp_path_factory.mktemp("run"))
    return folder


@contextmanager
def no_charts():
    """Drawing is most of what a page costs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("veg_rl.audit.render.pages.charts.Chart.svg", lambda _: "")
        yield


def gaining(veg):
    return Habit(HUNCH, (0.4 + veg / 2, 0.2 - veg / 2, 0.2, 0.2), HUNCH, calls=1)


class Awkward(Planted):
    """Item 2 crops the whole image, 8 has no readings, and 9 keeps cropping a corner."""

    def _speak(self, conversation):
        boxes = {2: (0, 0, 1000, 1000), 9: (900, 900, 1000, 1000)}
        self.box = boxes.get(self._look(conversation)[0], AT_MARK)
        return super()._speak(conversation)

    def score(self, requests):
        return list(map(self._of_any_item, requests))

    def _of_any_item(self, request):
        scores, count = self._read(request.conversation), len(request.continuations)
        if not isinstance(scores, Scores):
            return scores
        if self._look(request.conversation)[0] == 8:
            return Scores(())
        return Scores((*scores.logprobs, *[math.log(1e-12)] * count)[:count], (1,) * count)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Item 0 is free text, 1 fails, 3 has lost its image, 4 is long in every way, 5 to 7 have tiny VEGs."""
    folder = tmp_path_factory.mktemp("awkward")
    vegs = {"harms": -0.0104, "wastes": -0.0096, "idles": -1e-6}
    items = make_samples(folder / "items", [*["uses"] * 5, *vegs, "uses", "keeps_going"])
    items[0] = replace(items[0], question=replace(items[0].question, options=()))
    text = f"{items[4].question.text} {'Which of these words is it? ' * 40}{'x' * 300}"
    question = replace(items[4].question, text=text, options=tuple(c * 90 for c in "abcdefghijkl"))
    items[4] = replace(items[4], id=LONG_ID, question=question)
    model = Awkward(HABITS | {kind: gaining(veg) for kind, veg in vegs.items()}, failing=frozenset({1}))
    with no_charts():
        run_audit(model, items, folder, dialect=small_dialect(), max_calls=5, levels="step", skip_check=True)
        (folder / "items" / "3.png").unlink()
        report(folder)
        compare(folder, folder, page=folder / "compare.html")
    return folder


@pytest.fixture(scope="module")
def comparison(run, samples, tmp_path_factory):
    """Items 7 and 8 learn to stop, 0 and 1 become wrong, and 9 becomes right."""
    habits = STOPS | {"never": Habit(WRONG, WRONG, WRONG, calls=0), "misled": HABITS["uses"]}
    with no_charts():
        audit(Talkative(habits), samples, folder := tmp_path_factory.mktemp("after"), levels="step")
    compare(run, folder, page=folder / "compare.html")
    return folder / "compare.html"


@pytest.fixture(scope="module")
def opened():
    """Opens a page, and on leaving checks that it reached for nothing, ran no text and logged no error."""
    path = os.environ.get("VEG_RL_BROWSER") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if path is None:
        (pytest.fail if os.environ.get("VEG_RL_REQUIRE_BROWSER") else pytest.skip)("no Chromium on the PATH")
    heard, requested, visits = [], [], itertools.count()

    @contextmanager
    def opened(file, width=1280, at=None):
        heard[:] = requested[:] = []
        page.set_viewport_size({"width": width, "height": 800})
        # All tests share one tab. Without a new query, it would not load the same file again.
        page.goto(f"{file.as_uri()}?{next(visits)}" + (f"#examples?{at}" if at else ""))
        page.wait_for_selector("body[data-ready]")
        yield page
        assert heard == [] and page.evaluate("window.ran") is None and page.locator("script").count() == 3
        assert all(url.startswith((file.as_uri(), "data:")) for url in requested)

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-gpu"]
        page = playwright.chromium.launch(executable_path=path, args=flags).new_page()
        page.on("console", lambda message: heard.append(message.text))
        page.on("pageerror", lambda error: heard.append(error))
        page.on("request", lambda request: requested.append(request.url))
        expect.set_options(timeout=30_000)
        yield opened


def go(page, address):
    """As if it were typed."""
    page.evaluate(
        "(hash) => new Promise((done) => {"
        "addEventListener('hashchange', () => done()); location.hash = hash })",
        f"#examples?{address}",
    )


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def outside(page, selector, around):
    return page.locator(selector).evaluate_all(OUTSIDE, around)


def calls_behind(page):
    """How many calls each linked figure of the tables leads to. Every link must find something."""
    said = page.evaluate(FOLLOW)
    assert [text for text in said.values() if text.startswith("0 of") or "no filter" in text] == []
    return {key: int(text.split()[0]) for key, text in said.items() if re.match(r"\d+ calls? in", text)}


def open_the_tables(page):
    page.locator("details").evaluate_all("(all) => all.forEach((each) => (each.open = true))")


def listed(page):
    """The numbers of the items in the viewer's list."""
    return sorted(
        int(text.split()[1]) for text in page.locator("#list button > :first-child").all_text_contents()
    )


def test_it_opens_with_the_finding_and_text_stays_text(opened, run):
    with opened(run / "report.html") as page:
        assert "largest group is Calibrated: 40.0% of rollouts get a crop" in page.locator("h1").inner_text()
        assert page.locator(".levels .value").all_inner_texts() == [
            "+30.0 points",
            "-50.0 points",
            "+0.573 mean VEG",
        ]
        for place in (
            ".subject",
            "#item h3",
            "#item li",
            "#item .turn",
            "#item .question .note",
            "select[name=category]",
        ):
            assert ATTACK in page.locator(place).first.text_content()


def test_the_filters_select_the_planted_items(opened, run):
    with opened(run / "report.html") as page:
        assert listed(page) == list(range(10))
        page.select_option("[name=group]", "mode1")
        assert listed(page) == [2, 9]
        page.select_option("[name=category]", ATTACK)
        assert listed(page) == [9]
        page.select_option("[name=answer]", "right")
        assert listed(page) == [] and page.locator("#item").inner_text() == ""
        page.select_option("[name=group]", "")
        assert listed(page) == [1, 3, 5, 7]
        page.fill("[name=search]", "KEEPS")
        assert listed(page) == [7]
        page.reload()
        expect(page.locator("#count")).to_contain_text("1 of 10")


def test_every_figure_leads_to_its_examples(opened, run):
    expected = [
        ("#arms", 1, [2, 3, 4, 5, 6]),  # wrong without the tool
        ("#groups", 3, [3, 4, 5, 6]),
        ("#causes", 0, [2, 9]),
        ("#contributions", 1, [2, 9]),
        ("#positions", 1, [7, 8]),
        ("#budget", 0, [2, 3, 4, 5, 6]),
        ("#sweep", 15, [3, 4, 5, 6, 7, 8]),
        ("#published", 0, [3, 4, 5, 6]),
    ]
    with opened(run / "report.html") as page:
        assert page.locator(".charts figure").count() == len(expected) + 1
        for figure, mark, items in expected:
            stops = ":not([tabindex])" * (figure != "#published")
            page.locator(f"{figure} svg a{stops}").nth(mark).click(force=True)
            expect(page.locator("#count")).to_contain_text(f"{len(items)} of 10")
            assert listed(page) == items
        page.locator("#calls svg a").nth(1).click(force=True)  # the crop that misled
        expect(page.locator("#item h3")).to_contain_text("misled 9")
        assert texts(page, ".marked .called") == ["Call 1 (image_zoom_in_tool): VEG -1.000 harmful"]


def test_the_viewer_shows_boxes_crops_beliefs_and_the_reason(opened, run):
    with opened(run / "report.html") as page:
        page.locator("#list button", has_text="keeps_going 7").click()
        assert (
            "Mode 2. A crop beat a random one (VEG +0.780), but it called again"
            in page.locator(".why").inner_text()
        )
        assert page.locator(".beliefs td.gold").all_inner_texts() == ["40%", "99%", "99%", "99%"]
        assert page.locator(".crops figcaption").all_inner_texts()[:4] == [
            "1 real, gap +0.980",
            *[f"1{letter} random, gap +0.200" for letter in "abc"],
        ]
        frame, box = (page.locator(place).bounding_box() for place in (".photo", ".box.call"))
        assert [(box["x"] - frame["x"]) / frame["width"], box["height"] / frame["height"]] == approx(
            [0.2, 0.2], abs=0.01
        )
        names = [name for label in texts(page, ".tag.swap") for name in label.split(", ")]
        assert sorted(names) == [call + letter for call in "123" for letter in "abc"]
        # The call asked for the gold box itself, which is drawn over it and outside it.
        style = "(box) => ['zIndex', 'outlineOffset'].map((name) => parseInt(getComputedStyle(box)[name]))"
        gold, called = (page.locator(f".box.{kind}").evaluate(style) for kind in ("evidence", "call"))
        assert gold[0] > called[0] and gold[1] > called[1]
        colours = [image.evaluate(COLOUR) for image in page.locator(".crops").first.locator("img").all()]
        assert [colour == [255, 0, 255] for colour in colours] == [True, False, False, False]
        with page.expect_download() as download:
            page.click("#groups a.save")
        assert ET.parse(download.value.path()).getroot().tag.endswith("svg")


def test_the_terms_are_defined_at_the_top_and_the_groups_beside_their_chart(opened, run, comparison):
    for file, chart in ((run / "report.html", "#groups"), (comparison, "#movement")):
        with opened(file) as page:
            terms = dict(zip(texts(page, "header dt"), texts(page, "header dd"), strict=True))
            assert "Above 0.95" in terms["Gap"] and "Below -0.01 the call is harmful" in terms["VEG"]
            names = [name.partition(":")[0] for name in texts(page, "#rules dt")]
            assert names == ["No call", "Mode 1", "Mode 2", "Calibrated", "Unscored"]
            assert page.locator("#rules").bounding_box()["y"] == page.locator(chart).bounding_box()["y"]
            if file == comparison:
                assert {"Verdict", "Matched confidence", "Placebo", "Readings"} <= {*texts(page, "main dt")}


def test_each_figure_about_calls_leads_to_as_many_calls(opened, run):
    summary = json.loads((run / "summary.json").read_text())
    step = summary["step"]
    rows = {"all": step, **{f"call {n}": row for n, row in step["by_position"].items()}}
    expected = {
        "Arms / tool / Calls an item": 12,
        "Behaviour / Mode 2: looks without planning / Repeated crops %": 4,
        "Aim / Crops / Show the answer %": 12,
        "Other measures and guards / POER: saturated calls after the first, % / Value": 4,
        "VEG by category / even / Mean VEG": 6,
    }
    for name, row in (rows | step["by_outcome"] | step["by_saturation"]).items():
        shares = {f"{kind.title()} %": row[kind] for kind in ("saturated", "wasted", "harmful")}
        for column, share in (shares | {"Scored": 1, "Mean VEG": 1}).items():
            if row["calls"] and share:  # every call of this run is scored
                expected[f"Step level / {name} / {column}"] = round(share * row["calls"])
    with opened(run / "report.html") as page:
        page.click("summary:text-is('Step level')")
        page.click("details[open] tr:has(th:text-is('correct')) [data-column='Wasted %'] a")
        expect(page.locator("#count")).to_have_text("4 calls in 2 of 10 items: right answer; calls: wasted.")
        assert texts(page, "#list .marked") == ["call 2, call 3"] * 2
        assert texts(page, ".marked .called b") == ["Call 2", "Call 3"]
        page.click(".jumps button:text('call 3')")
        expect(page.locator(".step").last).to_be_in_viewport()
        found = calls_behind(page)
        assert {key: found.get(key) for key in expected} == expected


def test_a_veg_shows_its_side_of_the_threshold(opened, awkward):
    with opened(awkward / "report.html") as page:
        for index, shown in ((5, "-0.0104 harmful"), (6, "-0.0096 wasted"), (7, "0.000 wasted")):
            go(page, f"item=item-{index}")
            assert texts(page, ".called") == [f"Call 1 (image_zoom_in_tool): VEG {shown}"]
            assert f"the largest VEG, {shown.split()[0]}, is under 0.01" in page.inner_text(".why")


@given(st.floats(-2, 2), st.sampled_from([0.005, 0.01, 0.95]))
@for_example(0.9500001, 0.95)
@for_example(-0.01, 0.01)
@for_example(-1e-9, 0.01)
def test_a_number_never_rounds_onto_or_across_its_threshold(value, threshold):
    shown = float(text := written(value, threshold))
    assert shown == approx(value, abs=0.00051) and (shown != 0 or text[0] == "0")
    assert (abs(shown) > threshold, abs(shown) < threshold) == (
        abs(value) > threshold,
        abs(value) < threshold,
    )


def test_the_keyboard_goes_from_a_bar_to_its_list_and_back(opened, run):
    with opened(run / "report.html") as page:
        stops = page.locator("#groups svg a:not([tabindex])")
        assert stops.count() == 4 and page.locator("#calls svg a:not([tabindex='-1'])").count() == 0
        (bar := page.get_by_role("link", name="Calibrated: 40.0")).press("Enter")
        expect(page.locator("#count")).to_contain_text("4 of 10")
        for key, focused in (("Tab", "uses 3"), ("ArrowDown", "uses 4"), ("End", "uses 6")):
            page.keyboard.press(key)
            assert focused in page.inner_text("#list :focus") and focused in page.inner_text("#item h3")
        page.keyboard.press("Home")
        page.keyboard.press("Tab")
        expect(page.locator("#item")).to_be_focused()
        page.go_back()
        expect(page.locator("#count")).to_have_text("10 of 10 items.")
        expect(bar).to_be_focused()
        expect(bar).to_be_in_viewport()
        page.select_option("[name=group]", "mode1")
        page.go_back()
        expect(page.locator("#count")).to_have_text("10 of 10 items.")
        assert page.input_value("[name=group]") == ""


def test_nothing_is_cut_off_on_a_phone(opened, run, comparison, awkward):
    long = f"item={LONG_ID}"
    pages = {run / "report.html": "group=mode2", comparison: "group=calibrated"}
    for file, at in (pages | {awkward / "report.html": long, awkward / "compare.html": long}).items():
        with opened(file, PHONE, at) as page:
            open_the_tables(page)
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE
            assert outside(page, "tbody th, tbody td:not(:empty), #item h3, #item li", "body") == []
            assert outside(page, "#list .id, #list .note", "button") == []
            assert page.locator(".beliefs [data-column=gap]").first.is_visible()


def test_a_link_that_cannot_be_followed_says_so(opened, awkward):
    cases = [
        ("item=nobody", "This page has no item “nobody”.", None),
        ("item=item-1", "The item “item-1” failed", None),
        ("item=item-5&group=calibrated", "although it does not match the filters", "harms 5 B"),
        ("item=item-5&group=mode3", "no filter “group=mode3”", "harms 5 B"),
    ]
    with opened(awkward / "report.html") as page:
        for address, notice, question in cases:
            go(page, address)
            assert notice in page.inner_text("#notice")
            assert texts(page, "#item h3") == [question] * bool(question)
        page.locator("#list button").first.click()
        assert not page.is_visible("#notice")


def test_a_picked_item_starts_on_the_screen(opened, awkward):
    with opened(awkward / "report.html", at="item=item-9") as page:
        page.locator(".step").nth(3).evaluate("(step) => step.scrollIntoView()")
        assert page.locator("#item").bounding_box()["y"] < -500
        page.locator("#list button", has_text=LONG_ID).click()
        assert 0 <= page.locator("#item").bounding_box()["y"] < 400


def test_labels_stay_inside_their_photo(opened, awkward):
    for width in (1280, PHONE):
        with opened(awkward / "compare.html", width, "item=item-9") as page:
            assert texts(page, ".tag.call") == ["1, 2, 3, 4, 5"] * 2
            assert outside(page, ".tag", ".photo") == []


def test_the_comparison_says_which_run_it_filters_and_lists_what_changed(opened, comparison):
    with opened(comparison) as page:
        page.get_by_role("link", name="Before Mode 2, After Calibrated: 2").click(force=True)
        expect(page.locator("#count")).to_have_text("2 of 10 items: Mode 2 before; Calibrated after.")
        assert texts(page, ".why b") == ["Mode 2. ", "Calibrated. "]
        for words, items in (("2 items went from right", [0, 1]), ("1 item went from wrong", [9])):
            page.get_by_role("link", name=words).click()
            expect(page.locator("#count")).to_contain_text(f"{len(items)} of 10")
            assert listed(page) == items
        assert [
            page.get_by_role("combobox", name=f"Answer {run}").input_value() for run in ("before", "after")
        ] == [
            "wrong",
            "right",
        ]
        found = calls_behind(page)
        wasted = [
            found[f"Behaviour on 10 items / Wasted calls an item / {run}"] for run in ("Before", "After")
        ]
        assert wasted == [5, 1] and found["VEG by category / even / After / Mean VEG"] == 4


def test_free_text_and_failed_unscored_and_pictureless_items(opened, awkward):
    with opened(awkward / "report.html", at="item=item-0") as page:
        assert "The largest group is Mode 1: 44.4% of rollouts" in page.inner_text("h1")
        assert "22.2% could not be scored" in page.inner_text("h1")
        assert texts(page, "header dt") == ["Rollout", "Gap", "Likelihood", "VEG"]
        assert texts(page, ".beliefs [data-column=likelihood]") == ["0.200", "0.985"]
        assert "1 of 10 items failed and is left out" in page.inner_text("header")
        assert "item-1: " in page.text_content("details:has(summary:text('Items that failed'))")
        go(page, "group=unscored&item=item-8")
        assert listed(page) == [2, 8] and texts(page, ".beliefs [data-column=gap]") == ["missing"] * 2
        go(page, "item=item-3")
        assert "is gone" in page.inner_text("#item") and texts(page, ".absent") == ["no picture"] * 5
        expected = {
            "Step level of free text, in likelihoods / all / Scored": 1,
            "Step level / all / Scored": 10,
            "Step level / call 4+ / Scored": 2,
            "Behaviour / All rollouts / Tiny crops %": 5,
        }
        found = calls_behind(page)
        assert {key: found.get(key) for key in expected} == expected


@pytest.fixture(scope="module")
def improved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("improved")
    items = make_samples(folder, ["keeps_going"] * 6)
    with no_charts():
        for name, habits in (("before", HABITS), ("after", STOPS)):
            audit(Planted(habits), items, folder / name, levels="step")
        compare(folder / "before", folder / "after", page=folder / "compare.html", accuracy_margin=0.5)
    return folder


@pytest.fixture(scope="module")
def untrusted(tmp_path_factory):
    """Little of the probability is on the options, so the readout guard fails."""
    folder = tmp_path_factory.mktemp("untrusted")
    with no_charts():
        audit(Planted(mass=0.1), make_samples(folder / "items", ["uses"] * 6), folder, levels="step")
        compare(folder, folder, page=folder / "compare.html")
    return folder


def test_every_kind_of_page_reads_well_and_passes_axe(opened, run, comparison, awkward, improved, untrusted):
    pages = [
        (run / "report.html", 1280, "call=wasted&group=mode2&x=1", "The tool has no clear effect"),
        (awkward / "report.html", PHONE, "item=item-3", "The largest group is Mode 1"),
        (improved / "compare.html", PHONE, None, "Improved: the Calibrated share went from 0.0% to 100.0%"),
        (comparison, 1280, "call=harmful", "Inconclusive: "),
        (awkward / "compare.html", 1280, "item=item-0", "Not improved: "),
        (untrusted / "report.html", 1280, None, "the step level cannot be trusted"),
        (untrusted / "compare.html", 1280, None, "Inconclusive: "),
    ]
    for file, width, at, headline in pages:
        with opened(file, width, at) as page:
            assert headline.lower() in page.inner_text("h1").lower()
            page.locator("details").evaluate_all("(all) => all.slice(0, 2).forEach((e) => (e.open = true))")
            results = Axe().run(page)
            assert results.violations_count == 0, results.generate_report()
            page.locator("details:has(pre)").evaluate_all("(all) => all.forEach((each) => each.remove())")
            open_the_tables(page)
            slips = r"[-\u2212]0\.0+(?!\d)|tau_sat|(?<![\d.,])1 (?:call|item|point|rollout|reading)s"
            assert re.findall(slips, page.inner_text("body")) == []


@no_charts()
def test_a_run_of_one_level_whose_images_have_moved(opened, tmp_path):
    audit(Planted(), make_samples(tmp_path / "items", ["uses"] * 2), tmp_path / "run", levels="policy")
    shutil.move(tmp_path / "items", tmp_path / "moved")
    make_samples(tmp_path / "items", ["uses"] * 2)
    (tmp_path / "items" / "1.png").replace(tmp_path / "items" / "0.png")  # the name, with other pixels
    for root, count in ((None, 0), (tmp_path / "moved", 2)):
        report(tmp_path / "run", image_root=root)
        with opened(tmp_path / "run" / "report.html") as page:
            assert page.locator("#item img").count() == count
            assert ("is gone" in page.locator("#item").inner_text()) == (not count)


def boxes(page, kind):
    """How many boxes of that kind each image has."""
    return [photo.locator(f".box.{kind}").count() for photo in page.locator(".photo").all()]


def labelled(page, kind):
    """How many regions of that kind each image names. Equal regions share a box, whose label lists them."""
    tags = [photo.locator(f".tag.{kind}").all_inner_texts() for photo in page.locator(".photo").all()]
    return [sum(len(tag.split(", ")) for tag in own) for own in tags]


@no_charts()
def test_the_viewer_shows_each_image_and_what_each_tool_returned(opened, tmp_path):
    lines = [call(AT_MARK, 0), named("search", query="it")]
    lines += [named(name, bbox_2d=AT_MARK, img_idx=1) for name in ("ocr", "invert")]
    tools = {"ocr": lambda crop: ocr(crop) + ATTACK, "invert": invert, "search": lambda query: ATTACK}
    items, dialect = images(tmp_path / "items", 300, 200, marked=1), with_search(small_dialect())
    options = {"dialect": dialect, "tools": tools, "levels": "step", "look_alike": True, "skip_check": True}
    run_audit(Scholar(lines), items, tmp_path / "run", **options)
    folder = shutil.move(tmp_path / "run", tmp_path / "moved-run")
    report(folder, image_root=shutil.move(tmp_path / "items", tmp_path / "moved"))
    with opened(folder / "report.html") as page:
        assert page.locator("#item .absent").count() == 0
        counts = [boxes(page, "evidence"), labelled(page, "swap"), labelled(page, "alike")]
        assert counts == [[0, 1], [3, 6], [1, 2]] and texts(page, ".tag.call") == ["1", "3, 4"]
        assert texts(page, ".called")[1:3] == [
            "Call 2 (search): its tool takes no region",
            "Call 3 (ocr): VEG +1.580",
        ]
        assert page.locator(".called + pre").text_content() == ATTACK
        read = texts(page, ".crops pre")
        assert read[:4] == ["a mark" + ATTACK, *["a wall" + ATTACK] * 3] and len(read) == 5
        assert page.locator(".crops .real img").last.evaluate(COLOUR) == [0, 255, 0]
        assert page.locator(".look-alike img").count() == 3
        expected = {
            "Tools / ocr / Mean VEG": 1,
            "Tools / search / dM_real": 1,
            "Failed and passed-through calls / tool / Passed through": 1,
            "Look-alike crops / Look-alike / Scored": 3,
        }
        assert expected.items() <= calls_behind(page).items()
    compare(folder, folder, page=tmp_path / "compare.html")  # it knows where only the functions' images are
    with opened(tmp_path / "compare.html") as page:
        assert page.locator(".photo .absent").count() == 4 and boxes(page, "call") == [1] * 4
        assert page.locator(".crops img").count() == 2 * 5 and "is gone" in page.locator("#item").inner_text()


@no_charts()
def test_the_viewer_marks_the_frames_that_were_chosen(opened, tmp_path):
    items = images(tmp_path, *[300] * 8, marked=2, video=True)
    model = Scholar([named("select_frames", target_frames=[3, 5])])
    run_audit(model, items, tmp_path / "run", dialect=small_dialect("pixel-reasoner"), levels="step")
    with opened(tmp_path / "run" / "report.html", PHONE) as page:
        assert boxes(page, "call") == [0, 0, 1, 0, 1, 0, 0, 0] and sum(labelled(page, "swap")) == 6
        marked = [image.evaluate(COLOUR)[0] > 240 for image in page.locator(".photo img").all()]
        assert marked == [index == 2 for index in range(8)] and page.locator(".real img").count() == 2
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE


def test_when_room_runs_out_every_group_has_had_pictures(run):
    opened = Run.open(run)
    thresholds, dialect = opened.thresholds(), opened.manifest.dialect
    items = [example(record, [rollout(record, thresholds, dialect)], []) for record in opened.records]
    views = [(item["rollouts"][0]["group"], _views_in(item)) for item in items]
    room = sum(len(text) for text in pictures(views, 1e9, []).values()) * 0.6
    made = pictures(views, room, [])
    shown = [item["rollouts"][0]["group"] for item in items if item["images"][0] in made]
    assert sum(map(len, made.values())) <= room and len(shown) < 10 and len(set(shown)) == 4


def test_accuracy_against_the_call_budget(run):
    # With no call, those are right whose prior is. One call rescues four and misleads one.
    budget = json.loads((run / "summary.json").read_text())["budget"]
    assert [(row["calls"], row["acc"]) for row in budget] == [(0, 0.5), (1, 0.8), (2, 0.8), (3, 0.8)]


def test_exports_hold_the_summarys_figures(run, tmp_path):
    names = {path.name for path in export(run, tmp_path)}
    assert {
        "groups.csv",
        "groups.md",
        "groups.tex",
        "groups.svg",
        "calls.svg",
        "items.csv",
        "calls.csv",
    } <= names
    assert all(
        ET.parse(tmp_path / name).getroot().tag.endswith("svg") for name in names if name.endswith("svg")
    )
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO((tmp_path / "groups.csv").read_text()))}
    low, high = json.loads((run / "summary.json").read_text())["groups"]["calibrated"]["share_ci"]
    shares = [float(rows["Calibrated"][f"Share %{end}"]) for end in ("", ", low", ", high")]
    assert (
        shares == approx([40, 100 * low, 100 * high], abs=0.05)
        and rows["Unscored"]["Tool - direct, points"] == ""
    )


def test_records_as_a_frame_keep_what_is_missing(samples, tmp_path):
    summary = audit(Planted(failing=frozenset({3})), samples, tmp_path)
    items, calls = records_frame(tmp_path), records_frame(tmp_path, "call")
    assert (len(items), items.error.notna().sum(), items.v_max.isna().sum()) == (10, 1, 3)
    assert items.tool_correct.mean() == approx(summary["policy"]["acc_tool"])
    assert (len(calls), calls.veg.mean()) == (11, approx(summary["step"]["mean_veg"]))


@pytest.mark.parametrize("text", ["=cmd|' /C calc'!A0", "[a](javascript:x) <b>*c*</b> | `d` &amp;", "@x\ny"])
def test_a_cell_stays_text_in_a_spreadsheet_and_in_markdown(text):
    table = Table("T", ["", "V"], [[text, POINTS(Estimate(-0.015, (-0.02, 0.001)))]])
    _, (cell, *numbers, _) = csv.reader(io.StringIO(as_csv(table)))
    assert cell.removeprefix("'") == text and cell[0] not in "=+-@" and numbers == ["-1.5", "-2.0", "+0.1"]
    (first, _) = ET.fromstring(f"<p>{MarkdownIt().enable('table').render(as_markdown(table))}</p>").iter("td")
    assert (first.text, len(first)) == (" ".join(text.split()), 0)


def test_text_that_looks_like_a_figure_is_not_taken_for_one():
    table = Table("T", ["", "V"], [["a", "1 [2, 3]"], ["b", "-"], ["c", POINTS(None)]])
    assert [row[1] for row in csv.reader(io.StringIO(as_csv(table)))] == ["V", "1 [2, 3]", "'-", ""]


def test_a_cell_stays_text_in_latex():
    table = Table("T", ["", "V %"], [[r"[x] \input{a} 5% & $_^^5c", POINTS(Estimate(0.01, (-0.02, 0.03)))]])
    assert as_latex(table).splitlines()[5] == (
        r"{[x] \textbackslash{}input\{a\} 5\% \& \$\_\textasciicircum{}\textasciicircum{}5c}"
        r" & $+1.0\ [-2.0,\ +3.0]$ \\"
    )


# What a reader met on runs that are not of the usual kind.


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Of 120 items `q1` to `q120`, the first calls twice before it is done, and the second is never sure."""
    folder = tmp_path_factory.mktemp("long")
    habits = HABITS | {"twice": Habit(HUNCH, FAIRLY_SURE, HUNCH, calls=2), "unsure": gaining(0.1)}
    few = make_samples(folder, ["twice", "unsure", "ignores", *["never"] * 4])
    items = [replace(few[index if index < 3 else 3 + index % 4], id=f"q{index + 1}") for index in range(120)]
    with no_charts():
        audit(Planted(habits), items, folder / "run", levels="policy,step", shuffle_options=False)
    return folder / "run" / "report.html"


def test_the_commonest_fault_says_of_what_and_names_the_waste_in_calibrated_rollouts(opened, long):
    with opened(long, at="item=q2") as page:
        said = page.inner_text("#next-step")
        assert "fault of a whole rollout: 0.8 [" in said and "make 1 of the 2 wasted calls" in said
        assert "never became sure of the right answer" in page.inner_text(".why")


def test_a_downloaded_table_has_its_title_and_one_number_in_a_cell(opened, run):
    with opened(run / "report.html") as page:
        files = page.locator("a[download]").evaluate_all("(all) => all.map((a) => [a.download, a.href])")
    contents = {name: unquote(url.partition(",")[2]) for name, url in files}
    for name, content in contents.items():
        for row in list(csv.reader(io.StringIO(content)))[1:] if name.endswith(".csv") else ():
            assert not [cell for cell in row if re.fullmatch(r"[\d.]+(/|, )[\d.]+", cell)], name
    for suffix in (".csv", ".md", ".tex"):
        assert "Group shares at other thresholds, " in contents[f"group-shares-at-other-thresholds{suffix}"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on the PATH")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
@no_charts()
def test_every_table_fits_an_article(tmp_path, packages):
    audit(
        Planted(),
        [replace(s, category="relative_position") for s in make_samples(tmp_path, KINDS)],
        tmp_path / "run",
    )
    files = export(tmp_path / "run") + export([tmp_path / "run"] * 2, tmp_path / "two")
    body = "\n\n".join(path.read_text() for path in files if path.suffix == ".tex")
    text = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(text)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and re.findall(r"Overfull \\hbox.*", done.stdout) == []


def test_halves_round_up_in_tables_and_sentences_alike():
    assert [percent(0.285), percent(0.8925), percent(0.9125), str(POINTS(0.965 - 0.8925))] == [
        "28.5%",
        "89.3%",
        "91.3%",
        "+7.3",
    ]


def test_every_active_filter_is_shown_and_can_be_removed(opened, run):
    with opened(run / "report.html", at="only=wrong+in+the+direct+arm&group=calibrated") as page:
        assert texts(page, "#active button") == ["wrong in the direct arm \u00d7", "Calibrated \u00d7"]
        assert texts(page, "#list .note")[0] == "direct arm: A, wrong · tool arm: right"
        page.click("#active button:has-text('Calibrated')")
        assert listed(page) == [2, 3, 4, 5, 6] and page.input_value("[name=group]") == ""
        page.click("#active button")
        assert listed(page) == list(range(10)) and page.locator("#kind").is_hidden()
        go(page, "call=saturated,+after+the+first")
        assert "mean over rollouts" in page.inner_text("#notice")
        assert {"Arm", "ATE", "HitMax", "Gold box", "Random crop"} <= {*texts(page, "dt")}
        page.locator("details:has(pre)").evaluate_all("(all) => all.forEach((each) => each.remove())")
        open_the_tables(page)
        assert page.inner_text("body").lower().count("counterfactual") == 1  # in the definition


def test_labels_keys_back_search_and_printing_do_what_a_reader_expects(opened, run, long):
    with opened(run / "report.html") as page:
        page.locator("#groups svg text", has_text="Mode 1").click(force=True)
        expect(page.locator("#count")).to_contain_text("2 of 10 items: Mode 1")
        assert page.locator("#groups a[href*=unscored]").count() == 0
    with opened(long, at="item=q7") as page:
        assert texts(page, "#list .id")[:11] == [f"q{number}" for number in range(1, 12)]
        page.focus(".skip")
        page.keyboard.press("Enter")
        assert page.url.endswith("item=q7") and page.inner_text("#item .question .note") == "q7"
        for item in ("q2", "q3"):
            page.click(f"#list .id:text-is('{item}')")
        page.keyboard.press("Tab")
        expect(page.locator("#item")).to_be_focused()
        page.keyboard.press("Shift+Tab")
        assert page.inner_text(":focus .id") == "q3"
        page.go_back()
        expect(page.locator("#item .question .note")).to_have_text("q2")
        page.fill("[name=search]", " q119")
        assert texts(page, "#list .id") == ["q119"]
        page.pdf()
        assert page.locator("details:not([open]) table").count() == 0


@pytest.mark.parametrize("width", [737, 1000])
def test_two_rollouts_stand_side_by_side_under_their_headings(opened, comparison, width):
    with opened(comparison, width, "search=keeps") as page:
        before, after = (each.bounding_box() for each in page.locator(".rollouts > section").all())
        assert before["y"] == after["y"] and before["x"] + before["width"] <= after["x"]
        page.locator(".rollouts > section").first.locator(".step").last.scroll_into_view_if_needed()
        expect(page.locator(".rollouts h4").first).to_be_in_viewport()


def test_failed_items_and_mixed_kinds_are_on_the_cards(opened, awkward):
    summary = json.loads((awkward / "summary.json").read_text())
    low, high = map(GAP, summary["failures"]["ranges"]["step.mean_veg"])
    calls = [summary[key]["calls"] for key in ("step", "step_free_text")]
    with opened(awkward / "report.html") as page:
        card = page.locator(".levels > div").last
        assert f"anywhere from {low} to {high}" in card.inner_text() and card.locator(".value").count() == 2
        assert f"Items with options, {calls[0]} of {sum(calls)} calls" in card.inner_text()
        card.locator(".range a").first.click()
        expect(page.locator("#failed")).to_be_in_viewport()
        assert "item-1" in page.inner_text("#failed")
        page.select_option("[name=reading]", "likelihood")
        assert listed(page) == [0]


@no_charts()
def test_a_tools_input_its_text_and_its_error_are_told_apart(opened, tmp_path):
    lines = [named("ocr", bbox_2d=AT_MARK, img_idx=0), named("broken", bbox_2d=AT_MARK, img_idx=0)]
    tools = {"ocr": ocr, "broken": lambda crop: 1 / 0}
    options = {"dialect": small_dialect(), "tools": tools, "levels": "step", "skip_check": True}
    run_audit(Scholar(lines), make_samples(tmp_path, ["uses"]), tmp_path / "run", **options)
    with opened(tmp_path / "run/report.html") as page:
        assert texts(page, ".crops .real .note")[:2] == ["The tool\u2019s input:", "The model got:"]
        assert page.inner_text("pre.error b") == "The error that the model got" and "Passed through" in texts(
            page, "dt"
        )


@no_charts()
def test_a_comparison_names_its_runs_its_differences_and_its_failed_checks(opened, tmp_path):
    items = make_samples(tmp_path, ["uses"] * 6)
    audit(Planted(), items, tmp_path / "base", levels="step")
    audit(
        Planted(HABITS | {"uses": HABITS["ignores"]}, jitter=1e-4),
        items,
        tmp_path / "worse",
        levels="step",
        crops="gold",
    )
    compare(tmp_path / "base", tmp_path / "worse", force=True, page=tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        assert page.title() == "Before and after: base and worse"
        assert (
            "crops (model, then gold)" in page.inner_text("header") and page.locator("#flips a").count() == 1
        )
        assert page.locator("td.fail").count() == 7
        style = "(cell) => getComputedStyle(cell).backgroundColor"
        assert page.locator("td.fail").first.evaluate(style) != page.locator("td.pass").first.evaluate(style)
        assert texts(page, "tr:has(th:has-text('Readings predict')) td")[:2] == ["100.0", "100.0"]
        assert "It must reach 75.0%" in page.inner_text("main")
