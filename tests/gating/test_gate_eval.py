"""The gate at work in the rollout loop, and its evaluation, against hand arithmetic."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace as Bag

import pytest
import scouts
from PIL import Image
from pupils import pupil
from pytest import approx
from scouts import MIX, Scout, ServedScout, trained, write_items
from scripted import OPTIONS, call, small_dialect
from servers import serving

from veg_rl import BackendError, InputError
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at, rollout
from veg_rl.agent.tasks import run
from veg_rl.audit import Model, run_audit
from veg_rl.audit.figures.stats import ratio
from veg_rl.audit.preflight.checks import example
from veg_rl.data import load_samples
from veg_rl.gating import Gate, GatedAgent, evaluate_gate, format_evaluation, train_gate
from veg_rl.gating.evaluation.pairing import cost
from veg_rl.images import Box
from veg_rl.nouns import Turn
from veg_rl.protocol import Completion, Generate, Score


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def items(tmp_path):
    return write_items(tmp_path / "new", MIX * 10, first=1000)


def test_every_rule_by_hand(gate, items, tmp_path):
    figures = evaluate_gate(gate, Scout(), items, tmp_path / "out")
    turn = len(call().split()) + 1 + 101  # its words and its end, then the crop and its end
    whole, reading = 3 * turn + 2, 2  # a reading is the prefix and a letter
    expected = {  # accuracy, calls, tokens, rescues lost
        "always_allow": (1, 3, whole, 0),
        "gate": (1, 1, turn + 2 * reading, 0),
        "never_call": (0.25, 0, reading, 30),
        "call_limit": (1, 2, 2 * turn + reading, 0),
        "confidence": (1, 3, whole, 0),
        "ceiling": (1, 1, turn + 2 * reading, 0),
        "oracle": (1, 1, turn + reading, 0),
    }
    for name, values in expected.items():
        assert [
            figures["rules"][name][key] for key in ("accuracy", "calls", "tokens", "rescues_lost")
        ] == approx(values)
    assert (figures["calls_saved"], figures["acc_change"]) == approx((2 / 3, 0))
    assert figures["tokens_saved"] == approx(1 - (turn + 4) / whole)
    assert figures["calls_saved_ci"][0] < 2 / 3 < figures["calls_saved_ci"][1] and figures["time_saved_ci"]
    assert (figures["rescues"], figures["diverged"], figures["warnings"]) == (30, 0, [])
    floor = figures["rules"]["random"]
    assert (
        figures["share_of_ceiling"] == 1 and floor["calls"] == approx(1, abs=0.05) and floor["accuracy"] < 0.8
    )
    shares = {
        side: {n: g["share"] for n, g in own.items() if g["share"]} for side, own in figures["groups"].items()
    }
    assert shares == {
        "ungated": {"mode1": 0.25, "mode2": 0.75},
        "gated": {"no_call": 0.25, "calibrated": 0.75},
    }
    curve = figures["curves"]["confidence"]
    assert {(1, 3), (0.75, 2.25), (0.75, 0.75), (0.25, 0)} <= {
        *zip(curve["accuracy"], curve["calls"], strict=True)
    }
    plain = figures["against_threshold"]
    assert (plain["calls_change"], plain["gate_is_better"]) == (-2, True)
    text = format_evaluation(figures)
    assert "The classifier beats" in text and f" {whole:.2f}" in text and "saves 66.7 [" in text
    assert "Ceiling: sure and right" in text and "Floor: at random" in text and "Oracle" not in text
    assert json.loads((tmp_path / "out/evaluation.json").read_text()) == figures
    assert len((tmp_path / "out/outcomes.jsonl").read_text().splitlines()) == 40
    assert Image.open(tmp_path / "out/evaluation.png").width > 500


def test_a_wrong_prior_that_looks_sure_is_a_lost_rescue_and_a_tie_is_no_win(gate, tmp_path):
    items = write_items(tmp_path, ["knows", "uses", "bluffs"] * 10, first=1000)
    figures = evaluate_gate(gate, Scout(), items)
    assert (figures["acc_change"], figures["rescues"], figures["rescues_lost"]) == approx((-1 / 3, 20, 10))
    assert figures["warnings"] == ["On these items the gate loses more than its budget."]
    assert figures["against_threshold"]["calls_change"] == 0
    assert "does not beat a plain confidence" in " ".join(format_evaluation(figures).split())


def test_images_that_it_was_fitted_on_are_refused_under_any_name_or_format(gate, items):
    seen, model = gate.with_name("items") / "7.png", Scout()
    shutil.copy(seen, items.with_name("1000.png"))
    Image.open(seen).save(items.with_name("1001.png"), "BMP")
    with pytest.raises(InputError, match="images of 2 of the 40 items, such as 'item-1000'"):
        evaluate_gate(gate, model, items)
    assert not model.requests


def test_other_images_of_the_clusters_that_it_was_fitted_on_are_refused(tmp_path, items):
    def in_shops(path):
        return [replace(s, cluster=f"shop {index}") for index, s in enumerate(load_samples(path))]

    fitting = in_shops(write_items(tmp_path / "items", MIX * 44))
    run_audit(Scout(), fitting, tmp_path / "run", dialect=scouts.DIALECT, levels="step", skip_check=True)
    gate = train_gate(tmp_path / "run", tmp_path / "gate", budget=0.05)
    with pytest.raises(InputError, match="clusters of 40 of the 40 items, such as 'shop 0'"):
        evaluate_gate(gate, Scout(), in_shops(items))


def test_a_gate_holds_no_path_of_this_machine(tmp_path):
    run = scouts.audited(tmp_path, MIX * 44, Scout(str(tmp_path / "exp/checkpoint-9")))
    train_gate(run, tmp_path / "gate", budget=0.05)
    text = (tmp_path / "gate/gate.json").read_text()
    assert '"exp/checkpoint-9"' in text and tmp_path.name not in text


def test_an_agent_answers_for_another_model_only_when_forced(gate, items):
    asked = items.with_name("1000.png"), "knows 0 way?", OPTIONS
    with pytest.raises(InputError, match=r"trained for scout, not for other\. .*force=True"):
        GatedAgent(gate, Scout("other")).ask(*asked)
    assert GatedAgent(gate, Scout("other"), force=True).ask(*asked).stopped


def test_another_model_or_dialect_is_warned_of(gate, items, caplog):
    model, dialect = evaluate_gate(gate, Scout("other"), items, limit=2, max_calls=5)["warnings"]
    assert "trained for scout, not for other" in model and "max_calls (12, then 5)" in dialect
    assert caplog.messages == [model, dialect]


def test_a_failed_item_is_on_neither_side_and_a_dead_model_is_an_error(gate, items):
    def third_turn_of_the_slow(request):
        context = request.conversation
        return context.messages[1].parts[1].startswith("slow") and len(context.views) == 4

    figures = evaluate_gate(gate, Scout(failing=third_turn_of_the_slow), items)
    assert (figures["n"], figures["errors"]) == (30, 10)
    assert figures["rules"]["gate"]["calls"] == approx(2 / 3) and "fell over" in figures["warnings"][0]
    with pytest.raises(BackendError, match="in a row failed"):
        evaluate_gate(gate, Scout(failing=lambda _: True), items)


def untimed(figures):
    timed = ("time_saved", "seconds")
    if not isinstance(figures, dict):
        return figures
    return {name: untimed(own) for name, own in figures.items() if not name.startswith(timed)}


@pytest.mark.parametrize("error", [KeyboardInterrupt, BackendError])
def test_an_evaluation_resumes_to_the_same_figures_and_repeats_no_finished_item(gate, items, tmp_path, error):
    def asked(model):
        return {request.conversation.views[0].photo.path for request in model.requests}

    def dies(_):
        if len(first.requests) > len(whole.requests) // 3 and error is KeyboardInterrupt:
            raise error
        return len(first.requests) > len(whole.requests) // 3

    whole, first, second, out = Scout(), Scout(failing=dies), Scout(), tmp_path / "out"
    expected = evaluate_gate(gate, whole, items, skip_check=True)
    with pytest.raises(error):
        evaluate_gate(gate, first, items, out, skip_check=True)
    done = sum(len(block["pairs"]) for block in json.loads((out / "progress.json").read_text())["blocks"])
    for other, cause in [
        ({"seed": 1}, "settings.seed"),
        ({"limit": 8}, "items"),
        ({"max_calls": 2}, "dialect"),
    ]:
        with pytest.raises(InputError, match=f"holds another evaluation, which differs in {cause}"):
            evaluate_gate(gate, Scout(), items, out, **other)
    with pytest.raises(InputError, match="differs in gate"):
        evaluate_gate(Gate.load(gate).model_copy(update={"seed": 1}), Scout(), items, out)
    assert untimed(evaluate_gate(gate, second, items, out, skip_check=True)) == untimed(expected)
    assert done >= 7 and 40 - done <= len(asked(second)) <= 41 - done  # one item warms the model up
    assert (out / "progress.json").exists()


def test_look_alike_crops_are_refused(gate, items):
    with pytest.raises(InputError, match="look_alike is for an audit"):
        evaluate_gate(gate, Scout(), items, look_alike=True)


@pytest.mark.parametrize(
    ("ci", "verdict"),
    [([0.1, 0.3], "saves time"), ([-0.1, 0.3], "shows no saving"), ([-0.3, -0.1], "costs time")],
)
def test_it_says_whether_time_is_saved(ci, verdict):
    figures = json.loads((Path(__file__).parent / "evaluation-67b8e75.json").read_text())
    text = format_evaluation(figures | {"time_saved": sum(ci) / 2, "time_saved_ci": ci}, tables=False)
    assert verdict in " ".join(text.split())


def test_an_evaluation_of_the_first_release_is_printed_and_its_keys_are_still_written(gate, items):
    def keys(figures):
        inner = [(name, key) for name, own in figures.items() if isinstance(own, dict) for key in keys(own)]
        return {*figures, *inner}

    old = json.loads((Path(__file__).parent / "evaluation-67b8e75.json").read_text())
    text = " ".join(format_evaluation(old).split())
    assert "the gate is a classifier" in text and "saves 66.7 [" in text and "Ceiling" not in text
    assert keys(old) <= keys(evaluate_gate(gate, Scout(), items, limit=8))


def test_tokens_that_are_not_counted_are_missing(gate, items):
    class Silent(Scout):
        def _speak(self, *args):
            return Completion(super()._speak(*args).text)

    figures = evaluate_gate(gate, Silent(), items, limit=4)
    assert figures["tokens_saved"] is None is figures["rules"]["oracle"]["tokens"]
    assert "did not count" in figures["warnings"][0] and "% of tokens" not in format_evaluation(figures)


def test_rollouts_that_part_before_the_gate_acts_are_audited_apart(gate, items):
    class Restless(Scout):
        def _speak(self, request, *args):
            reply = super()._speak(request, *args)
            return replace(reply, text=reply.text.replace("mark", f"m{len(self.requests)}"))

    figures = evaluate_gate(gate, Restless(), items, limit=8)
    assert figures["diverged"] == 6 and figures["groups"]["gated"]["calibrated"]["share"] == 0.75


def test_free_text_is_gated_by_the_models_own_answer(gate, tmp_path):
    items = write_items(tmp_path / "new", MIX * 2, first=1000, free_text=True)
    with pytest.raises(InputError, match="no rule for free-text questions"):
        evaluate_gate(gate, Scout(), items)
    figures = evaluate_gate(trained(tmp_path, free_text=True), Scout(), items)
    assert (figures["calls_saved"], figures["acc_change"]) == approx((2 / 3, 0))


def test_the_command_measures_a_served_model(gate, items, veg_rl):
    with serving(ServedScout(), name="scout") as server:
        words = [
            "gate",
            "eval",
            "--gate",
            gate,
            "--model",
            "scout",
            "--data",
            items,
            "--base-url",
            server.url,
        ]
        code, out, _ = veg_rl(*words, "--limit", 4, "--json")
    figures = json.loads(out)
    assert (code, figures["calls_saved"], figures["acc_change"]) == approx((0, 2 / 3, 0))
    assert 0.5 < figures["tokens_saved"] < 2 / 3 and Image.open("runs/gate-scout-items/evaluation.png")
    with serving(ServedScout(), "bare") as server:
        code, _, said = veg_rl(*words[:-1], server.url)
    assert code == 2 and "no log-probabilities" in said


def test_a_question_is_answered_in_a_few_lines(gate, items, caplog):
    model, photo = Scout(), items.with_name("1000.png")
    with GatedAgent(gate, model) as agent:
        for image in (photo, Image.open(photo)):
            response = agent.ask(image, "fooled 2 way?", OPTIONS)
            assert (response.answer, response.calls, response.stopped) == ("C", 1, True)
        assert response.trajectory.turns[-1].text == "<answer>C</answer>"
        assert [type(request) for request in model.requests] == [Score, Generate, Score] * 2
        assert agent.ask(photo, "fooled 2 way?").calls == 3  # it has no rule for free text
        model.failing = lambda request: isinstance(request, Score)
        assert agent.ask(photo, "fooled 2 way?", OPTIONS).calls == 3 and "A reading failed" in caplog.text
        with pytest.raises(InputError, match="2 to 26"):
            agent.ask(photo, "Which?", "north")


def test_a_reading_with_little_probability_on_the_options_is_not_acted_on(gate, items, monkeypatch):
    belief = scouts.belief
    monkeypatch.setattr(scouts, "belief", lambda *args: {k: p / 100 for k, p in belief(*args).items()})
    with GatedAgent(Gate.load(gate), Scout()) as agent:
        assert agent.ask(items.with_name("1000.png"), "knows 2 way?", OPTIONS).calls == 3


@pytest.mark.parametrize("stop", [False, True])
def test_the_tokens_are_those_that_a_real_model_was_given_and_sampled(stop):
    with Model(pupil()) as model:
        dialect, question = model.dialect(), load_samples(pupil() / "items.jsonl")[0].question
        dialect = dialect.model_copy(update={"call": dialect.call.model_copy(update={"stop": stop})})
        backend = model.backend(dialect, example(dialect, question))
        generate, most = backend.generate, 0
        for seed in range(6):
            replies = []
            backend.generate = lambda requests, seen=replies: seen.extend(generate(requests)) or seen[-1:]
            path = run(backend, rollout(dialect, question, seed))
            backend.generate = generate
            price = run(backend, cost(dialect, question, path))
            assert price.before == tuple(reply.prompt_tokens - replies[0].prompt_tokens for reply in replies)
            assert price.whole == price.before[-1] + len(replies[-1].token_ids) and set(price.prefixes) == {1}
            most = max(most, len(path.calls))
    assert most > 1


@pytest.mark.parametrize("name", ["qwen3-vl", "deepeyes", "mini-o3", "pixel-reasoner", "thyme"])
def test_turns_with_no_token_ids_are_counted_alike_in_each_dialect(name, checkpoint, sample):
    dialect, question = small_dialect(name), sample.question
    looks = calls_at(dialect, question, [Box(0, 0, 64, 64), Box(50, 50, 190, 90)])
    path = replace(looks, turns=(*looks.turns, Turn("So, A.")))
    with Model(checkpoint("qwen3_vl" if name == "qwen3-vl" else "qwen2_5_vl")) as model:
        backend = model.backend(dialect, example(dialect, question))
        price = run(backend, cost(dialect, question, path))
        lengths = [
            len(backend._encoder.encode(conversation(dialect, question, path.until(n))).ids) for n in range(3)
        ]
    assert price.before == tuple(length - lengths[0] for length in lengths)
    assert (price.prefixes[1] > price.prefixes[0]) == (name == "thyme")  # which must close its thought first


def test_the_judge_grades_the_answers_of_both_arms_and_of_the_baselines(tmp_path):
    items = write_items(tmp_path / "new", ["uses"] * 2, first=1000, free_text=True)
    items.write_text(items.read_text().replace('"answer": "east"', '"answer": "sunrise"'))
    gate, judge = (
        trained(tmp_path, free_text=True),
        Bag(reply=lambda chat: "no" if "west" in chat.text else "yes"),
    )
    with serving(judge, "bare") as server, pytest.MonkeyPatch.context() as patch:
        belief = scouts.belief
        patch.setattr(scouts, "belief", lambda *args: belief(*args) | {"sunrise": 1e-4})
        rules = evaluate_gate(gate, Scout(), items, judge_url=server.url, judge_model="j")["rules"]
        assert evaluate_gate(gate, Scout(), items)["rules"]["gate"]["accuracy"] == 0
    assert [rules[name]["accuracy"] for name in ("always_allow", "gate", "call_limit", "never_call")] == [
        1,
        1,
        1,
        0,
    ]


@pytest.mark.parametrize("clusters", [6, 200])
def test_the_interval_of_a_ratio_covers_it(clusters):
    rng, covered = random.Random(0), 0
    for _ in range(500):
        totals = [(str(index), rng.uniform(1, 3)) for index in range(clusters)]
        low, high = ratio((name, total * rng.gauss(0.4, 0.1), total) for name, total in totals).ci
        covered += low <= 0.4 <= high
    assert 0.92 <= covered / 500 <= 0.98
    assert ratio([("a", 1, 0), ("b", None, 2)]).value is None and ratio([("a", 1, 2)]).ci is None
