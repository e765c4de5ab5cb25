"""Every command of the three guides, in its order, with a small model in place of the large one."""

import shutil
from pathlib import Path

import pytest
import scouts
import yaml
from manual import blocks, commands
from scripted import small_dialect, write_held_out, write_items
from servers import serving

from veg_rl.agent.loading import remember_dialect
from veg_rl.cli import recipe
from veg_rl.gating.proxy import serve_gate
from veg_rl.gating.proxy.telemetry import Metrics

RECIPE = "recipes/grpo_veg.py"
SHORT = (
    "--max_steps 1 --num_generations 2 --per_device_train_batch_size 2 --audit_levels step --report_to none"
)


@pytest.fixture
def follow(veg_rl):
    def follow(guide, replaced, added):
        """`added` has further flags, by the first word of a command."""
        for words in commands(f"guides/{guide}", program="veg-rl|accelerate launch"):
            words = [str(replaced.get(word, word)) for word in words] + added.get(words[0], "").split()
            if words[0] == RECIPE:
                assert recipe.main(words[1:]) == 0
            else:
                code, _, said = veg_rl(*words)
                assert code == (words[0] == "compare"), said  # one step improves nothing

    return follow


def small_model(checkpoint, max_turn_tokens):
    dialect = small_dialect().with_settings(max_turn_tokens=max_turn_tokens, max_calls=2)
    remember_dialect(dialect, shutil.copytree(checkpoint(), Path("model")))
    return "model"


def test_auditing(follow, checkpoint):
    items = write_items(Path("data"), ["uses"] * 2)
    follow("audit.md", {"Qwen/Qwen3-VL-8B-Instruct": small_model(checkpoint, 4), "items.jsonl": items}, {})
    assert Path("runs/trial/report.html").exists() and Path("runs/before/export/arms.tex").exists()


def test_training(follow, checkpoint):
    items = write_items(Path("data"), ["uses"] * 2)
    replaced = {"Qwen/Qwen3-VL-4B-Instruct": small_model(checkpoint, 64), "1000000": 1024}
    replaced |= {"items.jsonl": items, "held-out.jsonl": write_held_out(Path("held"))}
    follow("train.md", replaced, {"teach": "--max-steps 1", RECIPE: SHORT})
    assert all(Path("runs", run, "adapter_config.json").exists() for run in ("taught", "veg", "outcome"))


def test_gating(follow, monkeypatch, caplog):
    async def stop_once_it_serves(server, _):
        return server.started

    monkeypatch.setattr("veg_rl.audit.figures.trust.pixels_ignored", lambda _: ())  # the scripted model does
    monkeypatch.setattr("uvicorn.Server.on_tick", stop_once_it_serves)
    monkeypatch.setitem(serve_gate.__kwdefaults__, "port", 0)
    remember_dialect(scouts.DIALECT, Path())
    with serving(scouts.ServedScout()) as server:
        replaced = {"Qwen/Qwen3-VL-8B-Instruct": "scout", "http://localhost:8000": server.url}
        replaced["fitting.jsonl"] = scouts.write_items(Path("fitting"), scouts.MIX * 42)
        replaced["other.jsonl"] = scouts.write_items(Path("other"), scouts.MIX * 2, first=1000)
        follow("gate.md", replaced, {"audit": "--dialect veg_rl_dialect.yaml --counterfactuals 2"})
    assert Path("runs/gate-eval/evaluation.json").exists() and "Listening on" in caplog.text
    (rule,) = yaml.safe_load(*blocks("guides/gate.md", "yaml"))["groups"][0]["rules"]
    assert Metrics().registry.get_sample_value(rule["expr"].split()[0]) == 0
