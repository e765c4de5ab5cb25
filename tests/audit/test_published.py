"""The five published dialects through the command line, against a server whose behaviour is planted."""

import json
import socket

import pytest
import yaml
from pytest import approx
from scripted import KINDS, write_items
from servers import serving
from speakers import FAMILIES, Fixed, Speaker, thyme

from veg_rl.audit.store.folder import Run
from veg_rl.cli.experiments import paper
from veg_rl.sandbox import Sandbox

# The regions of the three calls of `keeps_going`, whose later two zoom into the middle of the first.
BOXES = {
    "deepeyes": [(39, 39, 80, 80)] * 3,  # from 22 to 45 of the 112 pixels that it is shown
    "pixel-reasoner": [(20, 20, 100, 100), *[(32, 32, 88, 88)] * 2],  # a tenth of the source all round
    "mini-o3": [(40, 40, 80, 80), *[(50, 50, 70, 70)] * 2],
    "qwen3-vl": [(40, 40, 80, 80), *[(44, 44, 76, 76)] * 2],  # grown to 32 pixels
    "thyme": [(40, 40, 80, 80), (50, 50, 70, 70), (55, 55, 65, 65)],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_planted_groups_and_veg(family, veg_rl, tmp_path, request):
    """The figures are worked out at the top of test_audit.py."""
    flags = {"deepeyes": ["--max-pixels", 14000], "thyme": ["--allow-code"]}.get(family, [])
    if family == "thyme":
        request.getfixturevalue("bubblewrap")
    data = write_items(tmp_path / "data", KINDS)
    with serving(Speaker(family)) as server:
        code, out, err = veg_rl(
            *("audit", "--model", FAMILIES[family][0], "--base-url", server.url, "--data", data, *flags),
            *("--out", "run", "--max-calls", 4, "--corruptions", "random_crop", "--json"),
        )
    assert code == 0, err
    summary = json.loads(out)
    assert (summary["dialect"], summary["n"], summary["errors"]) == (family, 10, 0)
    assert [summary["policy"][key] for key in ("acc_tool", "acc_direct")] == approx([0.8, 0.5])
    crop = summary["trajectory"]["random_crop"]
    assert [crop["acc"], crop["hit_max"], crop["acc_forced"]] == approx([0.3, 0.2, 0.5])
    assert summary["step"]["mean_veg"] == approx((4 * 1.58 + 2 * 0.78 - 1) / 12)
    shares = {name: group["share"] for name, group in summary["groups"].items()}
    assert shares == approx({"no_call": 0.2, "mode1": 0.2, "mode2": 0.2, "calibrated": 0.4, "unscored": 0})
    assert summary["usage"]["cached_tokens"] > 0 and summary["guards"]["readout"]["ok"]
    going = next(record for record in Run.open("run").records if record.sample.id == "item-7")
    assert [call.box for call in going.arms["tool"].trajectory.calls] == BOXES[family]


def test_code_needs_the_flag_itself(veg_rl, tmp_path):
    data = write_items(tmp_path / "data", ["uses"])
    (tmp_path / "audit.yaml").write_text("allow_code: true")
    with serving(Speaker("thyme")) as server:
        words = "audit", "--model", "Kwai-Keye/Thyme-RL", "--base-url", server.url, "--data", data
        for more in ([], ["--config", "audit.yaml"]):
            code, _, err = veg_rl(*words, *more)
            assert code == 2 and "--allow-code" in err
    assert not server.requests


def test_with_no_sandbox_it_refuses(veg_rl, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    data = write_items(tmp_path / "data", ["uses"])
    with serving(Speaker("thyme")) as server:
        code, _, err = veg_rl(
            "audit", "--model", "Thyme-RL", "--base-url", server.url, "--data", data, "--allow-code"
        )
    assert code == 2 and "bubblewrap" in err and not server.requests


def test_the_audit_goes_on_after_programs_that_are_stopped(bubblewrap, veg_rl, tmp_path, monkeypatch):
    monkeypatch.setitem(Sandbox.__init__.__kwdefaults__, "seconds", 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        programs = [
            f"import socket as s\ns.create_connection({listener.getsockname()}, timeout=1)",
            f"open({str(tmp_path / 'escaped')!r}, 'w').write('x')",
            "while True: pass",
            "print(6 * 7)",
        ]
        honest = Speaker("thyme")

        def reply(chat):
            done = (chat.open or "").count("</sandbox_output>")
            if done < len(programs):
                return f"<code>{programs[done]}</code>"
            return honest.reply(chat)

        data = write_items(tmp_path / "data", ["uses"])
        with serving(Fixed(reply, honest.next_token)) as server:
            code, out, _ = veg_rl(
                *("audit", "--model", "Thyme-RL", "--base-url", server.url, "--data", data, "--out", "run"),
                *("--allow-code", "--levels", "step", "--json"),
            )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not (tmp_path / "escaped").exists()
    calls = Run.open("run").records[0].arms["tool"].trajectory.calls
    assert [call.malformed for call in calls] == [True, True, True, False, False]
    assert calls[3].printed.strip() == "42"
    step = json.loads(out)["step"]
    assert (code, step["calls"], step["scored"], step["mean_veg"]) == (0, 5, 1, approx(1.58))


def test_an_output_of_unknown_origin_is_flagged(bubblewrap, veg_rl, tmp_path):
    def reply(chat):
        drawn = "part = np.full((40, 40, 3), (255, 0, 255), np.uint8)"
        call = thyme([0.2, 0.2, 0.4, 0.4], None, False).replace("part = cv2.imread", f"{drawn} #", 1)
        return "</think><answer>A</answer>" if chat.open else call

    data = write_items(tmp_path / "data", ["uses"])
    with serving(Fixed(reply)) as server:
        _, out, _ = veg_rl(
            *("audit", "--model", "Thyme-RL", "--base-url", server.url, "--data", data, "--out", "run"),
            *("--allow-code", "--levels", "step", "--json"),
        )
    summary, arm = json.loads(out), Run.open("run").records[0].arms["tool"]
    assert summary["arms"]["tool"]["unlocated_calls"] == 1 and "is unknown" in " ".join(summary["warnings"])
    for swap in arm.evidence.counterfactuals[0]:
        (view,) = swap.views
        assert (swap.overlap, view.made, view.box.size) == (None, None, (80, 80))
        assert view.size == arm.trajectory.calls[0].views[0].size


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_items(tmp_path / "data", ["uses", "ignores", "never", "uses"])

    def grid(*models, **more):
        options = {"corruptions": ["blank"], "max-pixels": 14000}
        content = {"out": "paper", "options": options, "benchmarks": ["vstar:data/items.jsonl"]}
        (tmp_path / "grid.yaml").write_text(yaml.safe_dump(content | {"models": list(models)} | more))
        return tmp_path / "grid.yaml"

    return grid


def test_the_papers_tables_stand_beside_its_figures(grid, capsys, tmp_path):
    with serving(Speaker("deepeyes")) as deepeyes, serving(Speaker("mini-o3"), name="another") as wrong:
        config = grid(
            {"model": "Mini-o3/Mini-o3-7B-v1", "base_url": wrong.url},
            {"model": "ChenShawn/DeepEyes-7B", "base_url": deepeyes.url},
            seeds=[0, 1],
        )
        assert paper(config, []) == 1  # the first model failed, and the second was audited all the same
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    at = lines.index(["DeepEyes-7B/vstar", "4", "75.0", "+-0.0", "25.0", "+-0.0", "+50.0", "+-0.0"])
    assert lines[at + 1] == ["published", "83.3", "83.3", "-"]
    assert lines[at - 2] == ["Mini-o3-7B-v1/vstar", "-", "-", "-", "-"]
    assert (tmp_path / "paper/DeepEyes-7B/vstar/seed-1/report.html").exists()

    assert paper(config, ["--tables-only", "--json"]) == 0  # with both servers gone
    assert json.loads(capsys.readouterr().out)["rows"][1]["figures"]["step.mean_veg"]["mean"] == approx(
        3.16 / 3
    )


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"model": "Thyme-RL"}, "give --allow-code"),
        ({"model": "x", "dialect": "plain", "max_call": 3}, "max_call: unknown key"),
        ({"model": "x", "wording": 3}, "`wording` must be text"),
        ({"model": "x", "seeds": [1]}, "`seeds` cannot be set here"),
        ({"model": "other/DeepEyes-7B"}, "would share a folder"),
    ],
)
def test_a_slip_in_the_last_model_stops_the_recipe_before_the_first(grid, capsys, last, cause):
    with serving(Speaker("deepeyes")) as server:
        assert (
            paper(grid({"model": "DeepEyes-7B", "base_url": server.url}, last | {"base_url": server.url}), [])
            == 2
        )
    assert cause in capsys.readouterr().err and not server.requests


def test_the_shipped_grid_names_every_model_that_has_published_figures(
    tmp_path, monkeypatch, capsys, request
):
    monkeypatch.chdir(tmp_path)
    assert paper(request.config.rootpath / "recipes/audit_paper.yaml", ["--tables-only", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert (len(rows), sum(bool(row["published"]) for row in rows)) == (30, 7)
    assert all(row["published"].keys() <= row["figures"].keys() for row in rows)
