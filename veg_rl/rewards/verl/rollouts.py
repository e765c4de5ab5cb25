"""The agent loop's part: it makes an episode on verl's servers, and gives it in verl's terms."""

import asyncio
import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Lock
from typing import Any
from uuid import uuid4

from veg_rl.agent.tasks import run
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.tokens.turns import TurnRules
from veg_rl.models.encoders import make_encoder
from veg_rl.models.services import OpenServices
from veg_rl.nouns import Group
from veg_rl.protocol import Forced
from veg_rl.rewards.episodes import metrics
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.episodes.grading import Grader
from veg_rl.rewards.episodes.maker import EpisodeMaker
from veg_rl.rewards.episodes.monitor import Monitor
from veg_rl.rewards.verl.backend import Send, VerlBackend
from veg_rl.rewards.verl.batches import Record
from veg_rl.rewards.verl.items import read_item
from veg_rl.rewards.verl.settings import NAME, Settings
from veg_rl.seeds import seed_for

_AT_ONCE = 256  # rollouts in one of verl's workers


class Rollouts:
    """All that the rollouts in one of verl's workers share.

    Each runs in a thread, which leaves verl's event loop free. The encoder and its caches are for one thread
    at a time, so a rollout holds a lock, except while it waits for a server, a judge or a tool.
    """

    def __init__(self, config: Any, processor: Any) -> None:
        settings, path = Settings.checked(config), config.actor_rollout_ref.model.path
        self._config, self._every = config.actor_rollout_ref.rollout, settings.full_probe_every
        dialect, checkpoint = settings.dialect_for(path), Checkpoint.find(path)
        encoder = make_encoder(copy.deepcopy(processor), dialect)  # verl uses its own on the event loop
        context = self._config.max_model_len or checkpoint.config.get_text_config().max_position_embeddings
        self._rules = TurnRules(encoder, checkpoint.config, checkpoint.eos_ids(), context)
        self._services = OpenServices(settings.services, dialect)
        handlers = {kind: self._unlocking(serve) for kind, serve in self._services.handlers.items()}
        self._maker = EpisodeMaker(dialect, encoder, settings.reward, Grader(None, None, dict, handlers))
        self._monitor = Monitor(self._config.temperature)
        self._threads = ThreadPoolExecutor(_AT_ONCE, "rollout")
        self._lock = Lock()
        self._running = 0

    async def make(self, client: Any, sampling: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of an `AgentLoopOutput`. `row` is the data's row, with what verl adds to it."""
        loop, session = asyncio.get_running_loop(), uuid4().hex  # one session keeps to one prefix cache

        async def together(requests: Sequence[Mapping[str, Any]]) -> list[Any]:
            replies = (client.generate(session, **request) for request in requests)
            return await asyncio.gather(*replies, return_exceptions=True)

        send = self._unlocking(lambda some: asyncio.run_coroutine_threadsafe(together(some), loop).result())
        return await loop.run_in_executor(self._threads, self._make, send, sampling, row)

    def _make(self, send: Send, sampling: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
        sample, held_out = read_item(row)
        step, start = int(row["global_steps"]), time.perf_counter()
        seed = seed_for(self._config.seed, sample.id, step, int(row["session_id"]))
        dialect = self._maker.dialect.with_settings(
            temperature=sampling["temperature"],
            top_p=sampling["top_p"],
            top_k=max(sampling["top_k"], 0),
            presence_penalty=0.0,
            max_tokens=self._config.response_length,
        )
        maker = replace(self._maker, dialect=dialect)
        backend = VerlBackend(send, maker.encoder, self._rules, self._config.prompt_length)
        with self._under_way():
            task = maker.make(sample, seed, in_full=held_out or seed % self._every == 0)
            episode = run(backend, task, {**maker.grader.services, Forced: backend.generate})
            if episode.diagnosis and not held_out:
                self._monitor.see_readings(step, [episode.diagnosis], last=False)
            output = _output(maker, backend, episode, step)
        return output | {"metrics": {"generate_sequences": time.perf_counter() - start}}

    @contextmanager
    def _under_way(self) -> Iterator[None]:
        """Hold the lock. The last rollout to finish deletes the images that tools have made."""
        with self._lock:
            self._running += 1
            try:
                yield
            finally:
                self._running -= 1
                if self._services.images and not self._running:
                    for path in self._services.images.iterdir():
                        path.unlink()

    def _unlocking(self, wait: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def unlocked(requests: Any) -> Any:
            self._lock.release()
            try:
                return wait(requests)
            finally:
                self._lock.acquire()

        return unlocked


def _output(maker: EpisodeMaker, backend: VerlBackend, episode: Episode, step: int) -> dict[str, Any]:
    row, start, judged = episode.row, episode.completion.start, episode.correct is not None
    outcome = 0.0  # verl needs a number. The empty mask keeps an unjudged rollout's from every baseline
    if episode.correct is not None:
        well_formed = metrics.valid_format(maker.dialect, episode)
        outcome = episode.correct + maker.settings.format_weight * well_formed
    weights = step - 1 if backend.weights is None else backend.weights
    return {
        "prompt_ids": list(row.ids[:start]),
        "response_ids": list(row.ids[start:]),
        "response_mask": [int(own) for own in episode.per_token([float(judged)] * len(row.sampled))],
        "response_logprobs": ([0.0] * len(row.ids) if episode.error else backend.logprobs(row))[start:],
        "multi_modal_data": {"images": [backend.render(view) for view in row.views]},
        "mm_processor_kwargs": dict(maker.encoder.pixels.settings),
        "reward_score": outcome,
        "num_turns": 2 * len(row.sampled),  # verl counts the question and each turn's observations too
        "extra_fields": {
            NAME: Record.of(maker, episode).model_dump_json(),
            "reward_extra_info": dict(_for_validation(episode)),
            "min_global_steps": weights,
            "max_global_steps": weights,
        },
    }


def _for_validation(episode: Episode) -> Iterator[tuple[str, float]]:
    """verl averages these over rollouts, so figures for each call, such as the mean VEG, are left out."""
    if episode.correct is not None:
        yield "acc", float(episode.correct)
        yield "calls", float(len(episode.trajectory.calls))
    if episode.diagnosis and episode.probed_in_full:
        yield from ((group.value, float(episode.diagnosis.group is group)) for group in Group)
