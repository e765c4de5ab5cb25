"""verl's own classes in one process, without what needs GPUs or Ray's cluster.

Three things are stand-ins: vLLM's engine, the queue's storage, and Ray's handles.
"""

import asyncio
import importlib.util
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import hydra
import torch
import transfer_queue as tq
import verl
from tensordict import TensorDict
from transfer_queue.storage.managers.simple_storage_manager import AsyncSimpleStorageManager as Storage
from transfer_queue.utils.serial_utils import decode, encode
from transformers import AutoModelForImageTextToText, AutoProcessor
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ, get_trainer_cls
from verl.workers.rollout.llm_server import LLMServerClient
from verl_cases import FAIL, STEP

from veg_rl.backends.hf.sampling import SeededSampler
from veg_rl.protocol import Decoding

RECIPES = Path(__file__).parents[2] / "recipes" / "verl"


def compose(*overrides):
    with hydra.initialize_config_dir(str(RECIPES), version_base=None):
        return hydra.compose("qwen2.5-vl-7b-8gpu.yaml", list(overrides))


class Engine:
    """vLLM's `AsyncLLM`, by plain forward passes. It expands image placeholders, and reports raw scores.

    It draws tokens as `VegTrainer` does, so one seed gives one turn. A seed in `lines` gives that line.
    """

    def __init__(self, folder, lines):
        self.model = AutoModelForImageTextToText.from_pretrained(folder)
        self.processor = AutoProcessor.from_pretrained(folder)
        self.lines, self.known = lines, {}

    async def generate(self, prompt, sampling_params, **_):
        params, tokenizer = vars(sampling_params), self.processor.tokenizer
        if (line := self.lines.get(params.get("seed"))) == FAIL:
            raise ValueError(line)
        script = line and [*tokenizer.encode(line), tokenizer.eos_token_id]
        decoding = Decoding(**{name: params[name] for name in Decoding.model_fields if name in params})
        forced, banned = (
            [t for t, bias in params.get("logit_bias", {}).items() if s * bias > 0] for s in (1, -1)
        )
        sampler = SeededSampler(decoding, [params.get("seed", 0)], banned)
        planned = self.scores(prompt, script[:-1]) if script else None
        said, logprobs = [], []
        while len(said) < params["max_tokens"] and not {*said} & {*params.get("stop_token_ids", ())}:
            if params.get("stop") and params["stop"] in tokenizer.decode(said):
                break
            raw = planned[len(said)] if script else self.scores(prompt, said)[-1]
            (token,) = forced or [
                script[len(said)] if script else sampler(torch.tensor([said]), raw[None]).argmax().item()
            ]
            said.append(token)
            logprobs.append({token: SimpleNamespace(logprob=raw[token].item())})
        yield SimpleNamespace(
            outputs=[SimpleNamespace(token_ids=said, logprobs=logprobs, finish_reason="stop")]
        )

    @torch.no_grad()
    def scores(self, prompt, said):
        """The log-probabilities after the prompt, and after each token of `said`."""
        images, image = prompt["multi_modal_data"]["image"], self.processor.image_token_id
        key = (*prompt["prompt_token_ids"], None, *said, *(own.tobytes() for own in images))
        if key not in self.known:
            settings = prompt.get("mm_processor_kwargs", {})
            pixels = self.processor.image_processor(images, return_tensors="pt", **settings)
            counts = iter((pixels["image_grid_thw"].prod(-1) // 4).tolist())
            ids = [t for t in prompt["prompt_token_ids"] for _ in range(next(counts) if t == image else 1)]
            ids = torch.tensor([ids + said])
            types = (ids == image).long()
            output = self.model(ids, mm_token_type_ids=types, **pixels, logits_to_keep=len(said) + 1)
            self.known[key] = output.logits[0].log_softmax(-1)
        return self.known[key]


class Queue:
    """TransferQueue's functions on a dict, with its own serialisation and packing."""

    def __init__(self):
        self.fields, self.tags = defaultdict(dict), defaultdict(dict)

    def kv_batch_put(self, keys, partition_id, fields=None, tags=None):
        for key, tag in zip(keys, tags or [{}] * len(keys), strict=True):
            self.tags[partition_id].setdefault(key, {}).update(tag)
        for name in () if fields is None else list(fields.keys()):
            column = fields[name]  # as the queue reads it: unlike `items`, this gives non-tensors as a list
            sent = decode(encode(Storage._select_by_positions(column, list(range(len(keys))))))
            for index, key in enumerate(keys):
                self.fields[key][name] = sent[index]
        return tq.KVBatchMeta(keys, [self.tags[partition_id][key] for key in keys], partition_id)

    def kv_batch_get(self, keys, partition_id, select_fields=None):
        rows = [self.fields[key] for key in keys]
        names = [name for name in select_fields or rows[0] if all(name in row for row in rows)]
        columns = {name: Storage._pack_field_values([row[name] for row in rows]) for name in names}
        return TensorDict(columns, batch_size=len(keys))

    def kv_list(self):
        return self.tags

    def kv_clear(self, keys, partition_id):
        for key in keys:
            del self.tags[partition_id][key]

    async def async_kv_batch_put(self, **given):
        return self.kv_batch_put(**given)

    async def async_kv_put(self, key, partition_id, tag):
        return self.kv_batch_put([key], partition_id, tags=[tag])

    def init(self):
        pass


def server_class(patch):
    """verl's server for vLLM. Its module imports much of vLLM, of which `generate` needs two names."""
    path = Path(verl.__file__).parent / "workers/rollout/vllm_rollout/vllm_async_server.py"
    imported = [line.split()[1] for line in path.read_text().splitlines() if line.startswith(("from", "imp"))]
    names = {"__version__": "0.24.0", "SamplingParams": sampling_params, "TokensPrompt": dict}
    with patch.context() as importing:
        for name in ["vllm", *(name for name in imported if "vllm" in name)]:
            importing.setitem(sys.modules, name, MagicMock(**names))
        spec = importlib.util.spec_from_file_location("server", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.vLLMHttpServer


def sampling_params(**given):
    return SimpleNamespace(**given, prompt_logprobs=None)


def handle(**methods):
    return SimpleNamespace(**{name: SimpleNamespace(remote=method) for name, method in methods.items()})


def returning(value):
    return lambda **_: asyncio.sleep(0, value)


def start(patch, config, engine):
    """verl's trainer, whose batches go through verl's worker, client and server to the engine."""
    queue = Queue()
    for name in (name for name in vars(Queue) if not name.startswith("_")):
        patch.setattr(tq, name, getattr(queue, name))
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
    trainer._init_tokenizer()
    trainer._init_dataloader()
    trainer._init_resource_pool_mgr()
    trainer.global_steps = STEP
    trainer.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[])

    server = object.__new__(server_class(patch))
    balancer = handle(
        require_acquire_fields=returning([]),
        require_release_fields=returning([]),
        acquire_server=returning(("only", handle(generate=server.generate))),
        release_server=lambda **_: None,
    )
    worker = AgentLoopWorkerTQ.__ray_actor_class__(config, LLMServerClient(config, balancer))
    vars(server).update(config=worker.rollout_config, model_config=worker.model_config, engine=engine)
    vars(server).update(global_steps=STEP - 1, replica_rank=0, _admitting=0)
    vars(server).update(_disaggregation_role="null", _submission_paused=False)

    async def roll_out(batch):
        await worker.generate_sequences(batch)
        await asyncio.gather(*worker.background_tasks)

    trainer.agent_loop_manager = SimpleNamespace(generate_sequences=lambda own: asyncio.run(roll_out(own)))
    return trainer, queue


def step(trainer):
    """A training step without the actor: the batch, after its advantages, and the step's metrics."""
    trainer.prepare_step()
    batch, metrics = trainer.replay_buffer.sample(STEP, "train", trainer.config.data.train_batch_size)
    batch = upsample_batch_to_divisible_size(batch, 5, trainer.tokenizer.eos_token_id)
    batch.reorder(torch.randperm(len(batch), generator=torch.Generator().manual_seed(0)).tolist())
    scores = tq.kv_batch_get(batch.keys, "train", ["rollout_log_probs"])["rollout_log_probs"]
    tq.kv_batch_put(batch.keys, "train", TensorDict({"old_log_probs": scores}, len(batch)))
    batch = trainer._compute_advantage(batch, metrics)
    trainer._compute_metrics(batch, metrics, {"step": 1.0}, STEP, 0)
    return batch, metrics
