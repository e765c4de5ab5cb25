"""The controls on a planted model, and on real architectures, which must take a prompt with no image."""

from dataclasses import replace

import pytest
from pytest import approx
from scholars import AT_MARK, Scholar, named, ocr
from scripted import KINDS, Planted, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.audit import compare, export, format_summary, run_audit
from veg_rl.audit.levels.controls import PLACEHOLDER, with_placeholders, without_image
from veg_rl.audit.store.folder import Run
from veg_rl.nouns import Trajectory
from veg_rl.protocol import Completion, Generate
from veg_rl.settings.audit import _DIALECTS

ALL = "no_image,placeholder,not_run"


class Controlled(Planted):
    """With no image it says A. A placeholder is a crop without the mark. It reasons before each call."""

    def _speak(self, conversation):
        if not conversation.views:
            return Completion("<answer>A</answer>")
        photo = conversation.views[0]
        seen = [
            replace(
                m, parts=tuple(replace(photo, fill="blank") if PLACEHOLDER in str(p) else p for p in m.parts)
            )
            for m in conversation.messages
        ]
        text = super()._speak(replace(conversation, messages=tuple(seen))).text
        return Completion("I will look. " * text.startswith("<tool_call>") + text)


def audit(model, samples, out, **options):
    return run_audit(
        model, samples, out, **{"dialect": small_dialect(), "max_calls": 4, "skip_check": True} | options
    )


def test_figures_worked_by_hand(tmp_path):
    model, samples = Controlled(), make_samples(tmp_path, KINDS)
    summary = audit(model, samples, out := tmp_path / "run", controls=ALL, levels="policy,step")
    found = {
        name: [own[key] for key in ("acc", "ate", "over_direct")] for name, own in summary["controls"].items()
    }
    # With the tool 8 are right, and without it 5. Items 0, 4 and 8 have the answer A. With placeholders,
    # `never` and `misled` are right, and `keeps_going` hits the limit, where it would be right if forced.
    assert found == {
        "no_image": approx([0.3, -0.5, -0.2]),
        "placeholder": approx([0.3, -0.5, -0.2]),
        "not_run": approx([0.5, -0.3, 0]),
    }
    assert summary["controls"]["placeholder"]["ate_forced"] == approx(-0.3)
    assert summary["controls"]["not_run"]["ate_ci"] == approx(
        [-end for end in summary["policy"]["ate_ci"][::-1]]
    )
    assert [summary["arms"][name]["mean_calls"] for name in ("no_image", "not_run")] == [0, 0]
    forced = [
        r.conversation
        for r in model.requests
        if isinstance(r, Generate) and len(r.conversation.messages[-1].parts) == 2
    ]
    reasoned = [own for own in forced if getattr(own.messages[-1].parts[0], "text", "") == "I will look. "]
    assert len(reasoned) == 8 and all(own.tools and len(own.views) == 1 for own in reasoned)

    said = " ".join(format_summary(summary).split())
    assert "offered it, changes accuracy by +30.0" in said and "With no image, 30.0 [" in said
    assert "With no image, 30.0 [" in (out / "report.html").read_text()
    moved = compare(out, out)
    assert moved["controls"]["not_run"]["after"] == 0.5 and moved["trajectory_ate"] == {}
    export(out)
    assert "not_run,50.0," in (out / "export/controls.csv").read_text()


def test_a_function_that_returns_text_gets_a_placeholder_too(tmp_path):
    model = Scholar([named("ocr", bbox_2d=AT_MARK, img_idx=0)])
    options = {"tools": {"ocr": ocr}, "levels": "policy", "controls": "placeholder"}
    arms = audit(model, make_samples(tmp_path, ["uses"]), tmp_path / "run", **options)["arms"]
    assert (arms["tool"]["acc"], arms["placeholder"]["acc"], arms["placeholder"]["mean_calls"]) == (1, 0, 1)


@pytest.mark.parametrize("name", _DIALECTS)
def test_every_dialect_can_leave_out_its_images(tmp_path, name):
    dialect, (sample,) = load_dialect(name), make_samples(tmp_path, ["uses"])
    blind = conversation(without_image(dialect), sample.question, Trajectory(), tool=False)
    assert not blind.views and sample.question.text in "".join(blind.messages[-1].parts)
    hidden = conversation(
        with_placeholders(dialect), sample.question, calls_at(dialect, sample.question, sample.boxes)
    )
    assert len(hidden.views) == 1 and str(hidden).count(PLACEHOLDER) == 1


@pytest.mark.parametrize("cache_gib", [0, None])
def test_a_batch_with_and_without_images_gives_what_each_gives_alone(checkpoint, tmp_path, cache_gib):
    samples, options = make_samples(tmp_path, ["uses"] * 2), {"levels": "policy", "max_turn_tokens": 4}
    for size in (1, 8):
        audit(
            checkpoint(),
            samples,
            tmp_path / str(size),
            controls=ALL,
            batch_size=size,
            cache_gib=cache_gib,
            **options,
        )
    alone, together = (Run.open(tmp_path / size).records for size in "18")
    assert alone == together and all(
        record.arms["no_image"].trajectory.turns[0].token_ids for record in alone
    )


def test_a_backend_that_cannot_be_made_to_answer_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Planted, "describe", lambda _: {"name": "closed", "continues": False})
    with pytest.raises(InputError, match="will not continue"):
        audit(Planted(), make_samples(tmp_path, ["uses"]), tmp_path / "run", controls="not_run")
