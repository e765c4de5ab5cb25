"""Training with vLLM as the sampler, through TRL's own integration.

One exercise runs on a stand-in, and under `make test-vllm` on real engines, each in processes of its own.
"""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace as Bag
from unittest.mock import MagicMock
from zlib import crc32

import peft
import pytest
import tiny
import torch
import vllm_stand_in
from real_vllm import ENVIRONMENT, serving
from safetensors.torch import save_file
from scripted import make_samples, small_dialect
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient

from veg_rl import BackendError, InputError
from veg_rl.agent import Dialect
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.turns import Act
from veg_rl.backends.vllm.queue import Draw
from veg_rl.images import Box
from veg_rl.nouns import Turn
from veg_rl.protocol import Decoding, Failure, Generate, Message
from veg_rl.rewards.grpo import vllm_colocated
from veg_rl.rewards.grpo.config import VegConfig
from veg_rl.rewards.grpo.trainer import VegTrainer

CLOSE, FAR = 2e-3, 0.05  # nats
UNTILED = {"do_image_splitting": False}
SETTINGS = {
    "use_vllm": True,
    "vllm_max_model_length": 1024,
    "temperature": 0.8,
    "max_steps": 2,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "counterfactuals": 1,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
}
LORA = {"r": 4, "target_modules": r".*(_proj|qkv)"}  # the vision tower too


def build(folder, model, patch, lora=False, **settings):
    """A random model never calls. Here a turn stops at an `e`, and a hash of its text says what it did."""

    def read_turn(_, __, text, *, finished, tool):
        corner = crc32(text.encode()) % 600
        if finished and tool and corner % 3:
            return Act(text, (f"{corner}, {corner}, {corner + 300}, 990e",))
        return Act(text, answer="AB"[len(text) % 2] if finished else None)

    patch.setattr("veg_rl.agent.rollout.read_turn", read_turn)
    content = small_dialect("plain").with_settings(max_turn_tokens=12, max_calls=2).model_dump()
    content["call"] |= {"close": "e", "stop": True}
    weights, processor = tiny.load(model)
    return VegTrainer(
        weights,
        VegConfig(str(folder / "out"), **SETTINGS | settings),
        samples(folder),
        Dialect.model_validate(content),
        processing_class=processor,
        peft_config=peft.LoraConfig(**LORA) if lora else None,
    )


def samples(folder):
    """Long enough to fill a block of the prefix cache. Each process writes its own copy."""
    return make_samples(folder / f"items-{os.environ.get('RANK', 0)}", ["?!" * 80] * 2)[:1] * 2


def turns(trainer, folder, count=2, **changes):
    """Requests after one crop each. They differ in the crop's pixels, and in no token."""
    dialect, question = trainer.dialect, samples(folder)[0].question
    paths = [calls_at(dialect, question, [Box(x, x, x + 40, x + 40)]) for x in (40, 120, 80)[:count]]
    contexts = [conversation(dialect, question, replace(path, turns=paths[0].turns)) for path in paths]
    return [replace(Generate(context, Decoding(temperature=0.8), 5, 4), **changes) for context in contexts]


def as_episode(trainer, request, reply):
    turn = Message("assistant", (Turn(reply.text, reply.token_ids),))
    row = trainer._encoder.encode(request.conversation.then(turn))
    return Bag(row=row, completion=row.sampled[0], error=None)


def drift(trainer, requests):
    """The largest gap between vLLM's log-probability of a token that it drew, and a plain forward pass's."""
    with trainer._generation.backends() as (backend, _):
        # One at a time, so that processes with unequal lists take unequal numbers of turns.
        episodes = [as_episode(trainer, request, *backend.generate([request])) for request in requests]
    gaps, encoder, config = [], trainer._encoder, trainer.model.config
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    banned = list(encoder.image_ids | {getattr(config, name) for name in names if hasattr(config, name)})
    for episode, theirs in zip(episodes, trainer._generation.logprobs(episodes), strict=True):
        row, span = episode.row, episode.completion
        with torch.no_grad():
            logits = trainer.model(
                **encoder.token_inputs([row], "right"), **encoder.pixel_inputs(row.views)
            ).logits
        logits[..., banned] = -torch.inf
        ours = (logits[0, span.start - 1 : -1] / 0.8).log_softmax(-1)[range(len(span)), row.ids[span.start :]]
        gaps.append((ours - torch.tensor(theirs)).abs().max().item())
    return max(gaps)


@torch.no_grad()
def shake(trainer, seed):
    """A large update, the same in every process."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in trainer.model.named_parameters():
        if weight.requires_grad:
            weight += (0.3 if ".vis" in name else 0.05) * torch.randn(weight.shape, generator=generator)


@contextmanager
def without(trainer, step):
    """Leave out one step of the synchronisation."""
    trl = trainer.vllm_generation
    with pytest.MonkeyPatch.context() as patch:
        if step == "weights":
            patch.setattr(trl, "sync_weights", lambda: None)
        elif trl.mode == "server" and trl.accelerator.is_main_process:
            post = trl.vllm_client.session.post
            done = Bag(status_code=200, raise_for_status=lambda: None, json=lambda: {"success": True})
            skipping = lambda url, **more: done if url.endswith(f"reset_{step}_cache") else post(url, **more)  # noqa: E731
            patch.setattr(trl.vllm_client.session, "post", skipping)
        elif trl.mode == "colocate":
            patch.setattr(
                trl.llm if step == "prefix" else trl.llm.llm_engine, f"reset_{step}_cache", lambda: True
            )
        yield


def exercise(trainer, folder):
    """Train, then hold vLLM to the policy after large updates: with the whole sync, and without each step."""
    played, logprobs = [], trainer._generation.logprobs
    trainer._generation.logprobs = lambda episodes: played.extend(episodes) or logprobs(episodes)
    trainer.train()
    logs = trainer.state.log_history[:2]
    report = {
        "processes": trainer.accelerator.num_processes,
        "turns": [len(episode.row.sampled) for episode in played],
        "grad_norm": [log["grad_norm"] for log in logs],
        "in the loss": [log["sampling/sampling_logp_difference/max"] for log in logs],
    }
    requests = turns(trainer, folder, 2 + trainer.accelerator.process_index)
    report["synchronised"] = [drift(trainer, requests)]
    for seed, step in enumerate(("weights", "prefix", "encoder")):
        shake(trainer, seed)
        try:
            with without(trainer, step):
                report[f"without {step}"] = drift(trainer, requests)
        except RuntimeError as error:  # `reload_weights` empties the worker's features, but not their index
            assert step == "encoder" and "Encoder cache miss" in str(error)
            return report | {"without encoder": torch.inf}
        report["synchronised"].append(drift(trainer, requests))
    return report


def assert_in_step(report):
    print(report)
    assert len(set(report["turns"])) > 1 and report["grad_norm"][0] > 0
    # The loss's own softmax includes the placeholders, to which a random model gives some probability.
    assert max(report["in the loss"]) < 0.2
    assert max(report["synchronised"]) < CLOSE
    assert min(report[f"without {step}"] for step in ("weights", "prefix", "encoder")) > FAR


def send_weights_by_file(patch, served):
    """TRL sends a server its weights over NCCL, which needs GPUs. Only that transport is replaced."""

    def update_named_params(client, _, named):
        save_file({name: weight.clone() for name, weight in named}, served / "sent")
        rpc = {"method": "load_sent_weights"}
        client.session.post(f"{client.base_url}/collective_rpc", json=rpc).raise_for_status()

    patch.setattr(VLLMClient, "init_communicator", lambda client, device: None)
    patch.setattr(VLLMClient, "update_named_params", update_named_params)


# On a stand-in.


@pytest.fixture
def colocated(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # TRL sets RANK and the like
    vllm_stand_in.install(monkeypatch)
    return partial(build, tmp_path, checkpoint("idefics3"), monkeypatch)


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = vllm_stand_in.Server(tiny.save("idefics3", tmp_path / "served"), UNTILED)
    send_weights_by_file(monkeypatch, server.folder)
    server.listen(monkeypatch)
    server.flags = {"vllm_mode": "server", "vllm_server_base_url": "http://stand-in.invalid"}
    return server


def test_a_colocated_engine_follows_the_policy(colocated, tmp_path):
    assert_in_step(exercise(colocated(), tmp_path))


def test_a_server_follows_a_policy_with_an_adapter(colocated, server, tmp_path):
    assert_in_step(exercise(colocated(lora=True, **server.flags), tmp_path))


def test_a_server_is_sent_each_image_once_a_batch(colocated, server, tmp_path):
    trainer = colocated(**server.flags)
    requests = turns(trainer, tmp_path, 3)  # one photo, and three crops
    for _ in range(2):
        server.received.clear()
        with trainer._generation.backends() as (backend, _):
            assert backend.generate(requests) == backend.generate(requests)
        assert len(server.received) == len(set(server.received)) == 4


@pytest.mark.parametrize(
    "miss",
    [{"error": "a cache miss"}, {"choices": [{"token_ids": [], "logprobs": {"content": []}}]}],
    ids=["vllm 0.32", "vllm 0.26"],
)
def test_a_server_that_loses_an_image_is_sent_it_again(colocated, server, tmp_path, caplog, miss):
    trainer = colocated(**server.flags)
    requests = turns(trainer, tmp_path, 3)
    with trainer._generation.backends() as (backend, _):
        expected = backend.generate(requests)
    server.miss = miss
    with trainer._generation.backends() as (backend, _):
        assert backend.generate(requests) == expected and all(reply.token_ids for reply in expected)
    assert "--mm-processor-cache-gb" in caplog.text


def test_a_sleeping_engine_wakes_for_the_turns_and_stays_out_of_mixed_precision(colocated):
    trainer = colocated(vllm_enable_sleep_mode=True, bf16=True, max_steps=1)
    trainer.train()
    assert trainer.vllm_generation.llm.asleep == {"weights", "kv_cache"}


def test_each_request_has_its_own_seed_limit_and_stop_and_draws_no_placeholder(colocated, tmp_path):
    trainer = colocated()
    favoured = torch.zeros(trainer.model.lm_head.out_features)
    favoured[list(trainer._encoder.image_ids)] = 50
    trainer.vllm_generation.llm.model.lm_head.register_forward_hook(lambda _, __, logits: logits + favoured)
    (request,) = turns(trainer, tmp_path, 1, max_tokens=6)
    with trainer._generation.backends() as (backend, _):
        (whole,) = backend.generate([request])
        changes = [{"seed": 6}, {"stop": trainer._encoder.decode(whole.token_ids[:2])}]
        changes += [{"max_length": whole.prompt_tokens + room} for room in (3, 0)]
        other, *cut = backend.generate([replace(request, **change) for change in changes])
    assert len(whole.token_ids) == 6 and other.token_ids != whole.token_ids
    assert [(r.token_ids, r.finished) for r in cut] == [(whole.token_ids[:n], n == 2) for n in (2, 3, 0)]
    assert not trainer._encoder.image_ids & {*whole.token_ids, *other.token_ids}

    episode = as_episode(trainer, request, whole)
    episode.row = replace(episode.row, views=episode.row.views[::-1])
    with pytest.raises(BackendError, match="another context"):
        trainer._generation.logprobs([episode])


def test_a_broken_draw_or_a_cache_that_stays_is_an_error(colocated, tmp_path, monkeypatch):
    trainer = colocated()
    llm, draws = trainer.vllm_generation.llm, iter([([70], [-1.0]), ([70] * 4, [torch.nan] * 4)])
    monkeypatch.setattr(llm, "sample", lambda *_: next(draws))
    with trainer._generation.backends() as (backend, _):
        short, unreal = backend.generate(turns(trainer, tmp_path))
    assert "broke off" in short.error and isinstance(unreal, Failure)
    monkeypatch.setattr(llm, "reset_prefix_cache", lambda: False)
    with pytest.raises(BackendError, match="old weights"):
        trainer.train()


def test_tensor_parallel_processes_run_the_same_jobs_however_many_turns_each_takes(monkeypatch):
    """Threads stand in for processes. One that missed a gather would break the barrier."""
    barrier, slots, served = threading.Barrier(2, timeout=5), [None, None], [[], []]

    def all_gather_object(shares, own, group):
        slots[group] = own
        barrier.wait()
        shares[:] = slots
        barrier.wait()

    def queue(llm, *_):
        def run(jobs):
            served[llm.rank].append(jobs)
            return [Bag(token_ids=[job], logprobs=[{job: Bag(logprob=-job)}]) for job in jobs]

        return Bag(context=9, run=run)

    def process(rank, rounds):
        accelerator = Bag(process_index=2 + rank, device=torch.device("cpu"))  # the second group of two
        trl = Bag(
            llm=MagicMock(rank=rank),
            tp_group=rank,
            tensor_parallel_size=2,
            accelerator=accelerator,
            enable_sleep_mode=False,
        )
        engine = vllm_colocated.ColocatedVllm(trl, Bag(pixels=Bag(settings={})))
        draws = [engine.run(jobs) for jobs in rounds]
        engine.end()
        return draws

    monkeypatch.setattr(torch.distributed, "all_gather_object", all_gather_object)
    monkeypatch.setattr(vllm_colocated, "EngineQueue", queue)
    asked = [[[1, 2], []], [[3], [4], [], [5, 6]]]
    with ThreadPoolExecutor(2) as threads:
        got = list(threads.map(process, range(2), asked))
    assert got == [[[Draw((job,), (-job,)) for job in jobs] for jobs in rounds] for rounds in asked]
    assert served == [[[1, 2, 3], [4], [], [5, 6]]] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 5},
        {"top_p": 0.9},
        {"off_policy_mask_threshold": 0.5, "top_k": 5, "vllm_importance_sampling_correction": False},
        {"vllm_structured_outputs_regex": "A"},
        {"vllm_enable_sleep_mode": True, "vllm_mode": "server"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_would_be_ignored_or_bias_the_loss_are_refused(tmp_path, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        VegConfig(str(tmp_path), **SETTINGS | settings)


def test_what_trl_refuses_is_bad_input(colocated):
    with pytest.raises(InputError, match="must divide world size"):
        colocated(vllm_tensor_parallel_size=2)


def test_an_engine_that_has_packed_its_weights_away_is_refused(colocated, monkeypatch):
    monkeypatch.setattr(vllm_stand_in.Engine, "parameters", lambda _: [torch.empty(0)])
    with pytest.raises(InputError, match="needs a GPU"):
        colocated()


def test_a_server_that_was_started_wrongly_is_told_its_flag(colocated, server):
    server.settings = {}
    with pytest.raises(InputError, match=r'--mm-processor-kwargs .*"do_image_splitting": false'):
        colocated(**server.flags).train()
    server.config["logprobs_mode"] = "raw_logprobs"
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        colocated(**server.flags)


# On real engines.


def save_for_vllm(family, folder):
    if family != "idefics3":
        return tiny.save_for_vllm(family, folder)
    torch.manual_seed(0)
    model, processor = tiny.idefics3()
    model.config.text_config.update({"hidden_size": 64, "head_dim": 32})  # the CPU kernels' smallest head
    type(model)(model.config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def in_processes(count, folder, **settings):
    """Each process's report of the exercise."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", str(count), __file__, str(folder), json.dumps(settings)]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, timeout=1800)
    reports = [json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(count)]
    assert [report["processes"] for report in reports] == [count] * count
    return reports


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("family", "processes", "lora"), [("idefics3", 1, True), ("qwen3_vl", 2, False)], ids=["lora", "parallel"]
)
def test_a_real_colocated_engine_follows_the_policy(tmp_path, family, processes, lora):
    save_for_vllm(family, tmp_path / "model")
    for report in in_processes(processes, tmp_path, lora=lora, vllm_tensor_parallel_size=processes):
        assert_in_step(report)


@pytest.mark.vllm
def test_a_real_server_follows_the_policy(tmp_path):
    for name in ("model", "served"):
        save_for_vllm("qwen2_5_vl", tmp_path / name)
    flags = ["--logprobs-mode", "processed_logprobs", "--enable-scale-out"]
    flags += ["--worker-extension-cls", "vllm_worker.Loader"]
    with serving(tmp_path / "served", tmp_path / "log", flags, VLLM_SERVER_DEV_MODE="1") as url:
        for report in in_processes(2, tmp_path, vllm_mode="server", vllm_server_base_url=url):
            assert_in_step(report)
    assert "cache miss" not in (tmp_path / "log").read_text()


def main(folder, settings):
    import vllm_worker  # noqa: F401

    patch = pytest.MonkeyPatch()
    send_weights_by_file(patch, folder / "served")
    # TRL would start it in bfloat16, which is too coarse to compare, and compile it, which takes minutes.
    patch.setattr(vllm_generation, "LLM", partial(vllm_generation.LLM, dtype="float32", enforce_eager=True))
    report = exercise(build(folder, folder / "model", patch, **settings), folder)
    (folder / f"report-{os.environ['RANK']}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
