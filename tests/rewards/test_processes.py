"""Two real processes over gloo, under each shipped configuration, held to one process."""

import gc
import json
import os
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from launching import KILLED, RECIPES, free_port, in_two, launcher
from pupils import build, identical, lora, pupil, recipe_flags, saved_weights
from pytest import approx, param
from transformers import PreTrainedModel

from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.cli.recipe import main as recipe
from veg_rl.rewards.recipe import audits

SLOW = pytest.mark.slow
DEEPSPEED = [SLOW, pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")]
ENGINES = {"ddp": "MULTI_CPU", "fsdp": "FSDP", "zero3": "DEEPSPEED"}


def train(folder, out, settings):
    """Leaves the model, and what this process saw."""
    trainer = build(folder, out, max_steps=2, **settings)
    accelerator, score, policy = trainer.accelerator, trainer._generate_and_score_completions, trainer.policy
    seen = {"world": accelerator.num_processes, "engine": accelerator.distributed_type.value}
    seen |= {"advantages": [], "turns": [], "stops": 0, "calls_inside": 0}

    def collective_calls():
        return torch.distributed.group.WORLD._get_sequence_number_for_group() if seen["world"] > 1 else 0

    def scoring(inputs):
        batch = score(inputs)
        episodes = batch["episodes"]
        rows = zip(batch["advantages"].tolist(), episodes, strict=True)
        seen["advantages"].append([value for row, e in rows for value in row[: len(e.completion)]])
        seen["turns"].append([len(episode.trajectory.turns) for episode in episodes])
        seen["stops"] += sum(episode.branch is not None for episode in episodes)
        return batch

    @contextmanager
    def counting():
        with policy() as backend:
            before = collective_calls()
            yield backend
            seen["calls_inside"] += collective_calls() - before

    trainer._generate_and_score_completions, trainer.policy = scoring, counting
    trainer.train()
    trainer.save_model()
    seen |= {"calls": collective_calls(), "logs": [own for own in trainer.state.log_history if "loss" in own]}
    (out / f"seen-{accelerator.process_index}.json").write_text(json.dumps(seen))


def weights(folder):
    return Checkpoint.find(folder).load_model("float32").state_dict()


@pytest.mark.parametrize(
    ("config", "family", "adapter"),
    [
        ("ddp", "qwen3_vl", False),
        ("fsdp", "qwen3_vl", False),
        param("ddp", "qwen2_5_vl", True, marks=SLOW),
        param("fsdp", "qwen2_5_vl", False, marks=SLOW),
        param("fsdp", "qwen3_vl", True, marks=SLOW),
        param("fsdp", "idefics3", False, marks=SLOW),
        param("zero3", "qwen3_vl", False, marks=DEEPSPEED),
        param("zero3", "qwen2_5_vl", False, marks=DEEPSPEED),
        param("zero3", "qwen3_vl", True, marks=DEEPSPEED),
        param("zero3", "idefics3", False, marks=DEEPSPEED),
    ],
)
def test_two_processes_give_the_advantages_and_the_weights_of_one(config, family, adapter, tmp_path):
    folder, one, two = pupil(family), tmp_path / "one", tmp_path / "two"
    # Three groups of four, so the middle one spans both processes. Only the first process audits.
    shared = {"beta": 0.5, "gradient_accumulation_steps": 2, "peft_config": lora() if adapter else None}
    halved = shared | {"per_device_train_batch_size": 3, "audit_steps": 1}
    assert in_two(config, train, folder, two, halved, precision="no") == [0, 0]
    train(folder, one, shared | {"per_device_train_batch_size": 6})

    files = one / "seen-0.json", two / "seen-0.json", two / "seen-1.json"
    whole, first, second = (json.loads(path.read_text()) for path in files)
    assert [seen["world"] for seen in (whole, first, second)] == [1, 2, 2]
    assert first["engine"] == ENGINES[config]
    assert sum(first["turns"][0]) != sum(second["turns"][0]) and len({*whole["turns"][0]}) > 2
    assert whole["stops"] == first["stops"] + second["stops"] > 0
    assert first["calls"] == second["calls"] > 0 and first["calls_inside"] == second["calls_inside"] == 0
    for step in (0, 1):
        assert any(whole["advantages"][step])
        together = first["advantages"][step] + second["advantages"][step]
        assert together == approx(whole["advantages"][step], abs=1e-4)
    assert abs(first["logs"][0]["kl"]) < 1e-7 < first["logs"][1]["kl"]  # the reference stays where it began

    expected, found = weights(one), weights(two)
    start = build(folder, tmp_path / "start", **shared).model.state_dict()
    moved = {name: (expected[name] - start[name]).norm() for name in expected}
    assert max(moved.values()) > 1e-3
    assert [n for n in expected if (found[n] - expected[n]).norm() > 1e-6 + 0.01 * moved[n]] == []


def run_recipe(flags):
    """Fails if a model is still in memory when an audit is about to load its own."""
    audit = audits.audit

    def with_memory_free(plan, out):
        folder = Path(flags[flags.index("--output_dir") + 1]).parent
        with (folder / f"shards-{os.environ['RANK']}").open("a") as file:
            print(plan.shard, file=file)
        assert not any(issubclass(type(thing), PreTrainedModel) for thing in gc.get_objects())
        return audit(plan, out)

    audits.audit = with_memory_free
    return recipe(flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "more"),
    [
        ("fsdp", "--beta 0.1 --dtype bfloat16"),
        param("fsdp", "--use_peft --beta 0.1 --dtype bfloat16", marks=SLOW),
        param("fsdp", "", marks=SLOW),
        param("ddp", "--use_peft --dtype bfloat16", marks=SLOW),
        param("ddp", "", marks=SLOW),
        param("zero3", "--beta 0.1 --dtype bfloat16", marks=DEEPSPEED),
        param("zero3", "--use_peft --beta 0.1 --dtype bfloat16", marks=DEEPSPEED),
    ],
)
def test_the_recipe_in_two_processes_survives_the_death_of_one(config, more, tmp_path, veg_rl):
    more += " --bf16 true --max_steps 3 --save_steps 1 --save_total_limit 1 --per_device_train_batch_size 4"
    more += " --audit_limit 2 --audit_share 0.4"
    unbroken, broken = (recipe_flags(pupil(), tmp_path / name, more) for name in ("unbroken", "broken"))
    assert in_two(config, run_recipe, unbroken) == [0, 0]
    # The first process has written all of its part of the second checkpoint.
    assert (
        in_two(config, run_recipe, broken, die_at=("transformers:Trainer", "_save_rng_state", 2))[1] == KILLED
    )
    assert [path.name for path in (tmp_path / "broken").glob("checkpoint-*")] == ["checkpoint-1"]
    assert in_two(config, run_recipe, broken) == [0, 0]

    assert identical(saved_weights(tmp_path / "broken"), saved_weights(tmp_path / "unbroken"))
    assert not identical(saved_weights(tmp_path / "broken"), saved_weights(pupil()))
    assert json.loads((tmp_path / "broken/recipe.json").read_text())["processes"]["count"] == 2
    assert json.loads((tmp_path / "broken/compare.json").read_text())["n"] == 2
    for rank in "01":  # each process audited one of the two items
        assert f"{rank}/2" in (tmp_path / f"shards-{rank}").read_text()
    assert not list((tmp_path / "broken").glob("*.shards"))
    if "--use_peft" not in more:
        dtype = "bfloat16" if "--dtype" in more else "float32"
        assert {str(own.dtype) for own in saved_weights(tmp_path / "broken").values()} == {f"torch.{dtype}"}
        assert json.loads((tmp_path / "broken/config.json").read_text())["dtype"] == dtype
    assert veg_rl("audit", "--model", "broken", "--data", pupil() / "items.jsonl", "--limit", 1)[0] == 0


@pytest.mark.parametrize("config", [param("ddp", marks=SLOW), param("zero3", marks=DEEPSPEED)])
def test_accelerate_launches_the_recipe_with_a_shipped_configuration(config, tmp_path, monkeypatch):
    for name, value in {
        "GLOO_SOCKET_IFNAME": "lo",
        "DS_ACCELERATOR": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
    }.items():
        monkeypatch.setenv(name, value)
    command = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes", "2"]
    command += ["--config_file", RECIPES / f"accelerate/{config}.yaml", "--main_process_port", free_port()]
    command += [RECIPES / "grpo_veg.py", *recipe_flags(pupil(), tmp_path, "--max_steps 2 --bf16 true")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Verdict: ") == 1
    assert json.loads((tmp_path / "recipe.json").read_text())["processes"]["count"] == 2


def test_the_shipped_configurations_ask_for_their_engines():
    assert {path.stem for path in (RECIPES / "accelerate").iterdir()} == set(ENGINES)
    (ddp, _), (fsdp, sharded), (zero3, staged) = launchers = [launcher(config) for config in ENGINES]
    assert ddp.multi_gpu and fsdp.use_fsdp and zero3.use_deepspeed
    assert all(args.num_processes == 8 and args.mixed_precision == "bf16" for args, _ in launchers)
    assert sharded["FSDP_VERSION"] == "2" and staged["ACCELERATE_DEEPSPEED_ZERO_STAGE"] == "3"
    assert staged["ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"] == "true"


@pytest.mark.parametrize(
    ("config", "changes", "more", "cause"),
    [
        ("fsdp", {"FSDP_VERSION": "1"}, "", "FSDP 1"),
        ("fsdp", {"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}, "--beta 0.1", "cpu_ram_efficient_loading"),
        ("fsdp", {"FSDP_ACTIVATION_CHECKPOINTING": "true"}, "", "turn off either"),
        (
            "ddp",
            {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "2"},
            "",
            "tensor",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(
    config, changes, more, cause, tmp_path, monkeypatch, capsys
):
    flags = recipe_flags(pupil(), tmp_path / "out", more)
    for name, value in (launcher(config)[1] | changes).items():
        monkeypatch.setenv(name, value)
    capsys.readouterr()
    assert recipe(flags) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def refused_twice(flags, log):
    with log.open("a") as file, redirect_stderr(file):
        assert recipe(flags) == 2
        os.environ["ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"] = "false"
        assert recipe([*flags, "--bf16", "true"]) == 2


@pytest.mark.parametrize("config", [param("zero3", marks=DEEPSPEED)])
def test_zero3_in_another_precision_or_that_would_save_no_model_is_refused(config, tmp_path):
    out, log = tmp_path / "out", tmp_path / "log"
    assert in_two(config, refused_twice, recipe_flags(pupil(), out), log) == [0, 0]
    assert "asks for bf16" in log.read_text() and "no whole model" in log.read_text() and not out.exists()
