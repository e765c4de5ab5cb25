"""A vLLM server that TRL sends the weights to. Each process asks it for its own turns, so none waits."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from cachetools import LRUCache
from trl.generation import vllm_client

from veg_rl.backends.tokens.batches import through_cache
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.backends.vllm.queue import Draw, Job
from veg_rl.errors import BackendError, InputError, brief
from veg_rl.images import View
from veg_rl.protocol import Failure

log = logging.getLogger(__name__)

_IN_FLIGHT = 64  # as many connections as TRL's client keeps
_CACHE_BYTES = 2**30
_TENSORS = ("kwargs_data", "mm_metadata")  # where these are null, the server uses what it has cached

_Features = dict[str, Any]  # images as the server has processed them: {field: {"image": [one for each]}}


class ServedVllm:
    def __init__(self, trl: Any, encoder: Encoder, needs_logprobs: bool) -> None:
        """`trl` is the trainer's `VLLMGeneration`, which has a client in the main process only."""
        self._trl = trl
        self._encoder = encoder
        self._placeholder: int = encoder.tokenizer.convert_tokens_to_ids(encoder.pixels.placeholder)
        self._images: LRUCache[View, _Features] = LRUCache(_CACHE_BYTES, getsizeof=_bytes)
        self._sent: set[View] = set()  # since the server's caches were last emptied
        self._server_keeps_images = True
        main = trl.accelerator.is_main_process
        url, *_ = gather_object([trl.vllm_client.base_url if main else None])
        with _asking():
            self._client = trl.vllm_client if main else vllm_client.VLLMClient(url)
            config = self._client.get_server_info()["model_config"]
        self.context: int = config["max_model_len"]
        if needs_logprobs and config["logprobs_mode"] != "processed_logprobs":
            raise InputError("start the vLLM server with `--logprobs-mode processed_logprobs`, for the loss")

    def begin(self) -> None:
        accelerator = self._trl.accelerator
        accelerator.wait_for_everyone()  # no turn may be under way
        self._trl.sync_weights()
        # If TRL sends only an adapter, it tells the main process's client alone to ask for it by name.
        (self._client.model,) = broadcast_object_list([self._client.model])
        if accelerator.is_main_process:
            # TRL resets only the prefix cache, without checking. Stale image features would remain.
            with _asking():
                for cache in ("encoder", "mm", "prefix"):
                    response = self._client.session.post(f"{self._client.base_url}/reset_{cache}_cache")
                    response.raise_for_status()
                emptied = response.json()["success"]
            if not emptied:
                raise BackendError("vLLM kept prefixes that the old weights computed; has it another client?")
        accelerator.wait_for_everyone()

    def run(self, jobs: Sequence[Job]) -> list[Draw | Failure]:
        views = [view for row, _ in jobs for view in row.views]
        images = dict(zip(views, through_cache(self._images, views, self._process), strict=True))
        placed = [self._placed(row, [images[view] for view in row.views]) for row, _ in jobs]
        with ThreadPoolExecutor(_IN_FLIGHT) as threads:
            # Siblings would all send their photo at once, so a request for one token takes it there first.
            if first := self._first_with_shared_images(jobs):
                short = [(jobs[index][0], {**jobs[index][1], "max_tokens": 1}) for index in first]
                list(threads.map(self._draw, short, [placed[index] for index in first]))
            return list(threads.map(self._draw, jobs, placed))

    def end(self) -> None:
        self._images.clear()
        self._sent.clear()

    def _first_with_shared_images(self, jobs: Sequence[Job]) -> list[int]:
        """One job for each prompt whose first image is new to the server, and is in other jobs too."""
        new = {i: row.views[0] for i, (row, _) in enumerate(jobs) if row.views[0] not in self._sent}
        uses = Counter(new.values())
        shared = {view: index for index, view in new.items() if uses[view] > 1}
        return list(shared.values()) if self._server_keeps_images else []

    def _process(self, views: list[View]) -> Iterator[tuple[View, _Features]]:
        images = [[view.render()] for view in views]
        with _asking():
            processed = self._client.image_features(images)
        return zip(views, processed, strict=True)

    def _placed(self, row: Encoded, images: Sequence[_Features]) -> _Features:
        """Merge the images' features, and point each at its own run of placeholder tokens in the row."""
        tokenizer, pixels = self._encoder.tokenizer, self._encoder.pixels
        places, end = [], 0
        for view, image in zip(row.views, images, strict=True):
            own = tokenizer.encode(pixels.expansion(view), add_special_tokens=False)
            start, length = row.ids.index(self._placeholder, end), own.count(self._placeholder)
            end = start + length
            if set(row.ids[start:end]) != {self._placeholder}:
                raise InputError("a vLLM server cannot be given tiled images; use `vllm_mode` colocate")
            # Some models count the tokens around the run too.
            if (theirs := image["mm_placeholders"]["image"][0]["length"]) not in (length, len(own)):
                raise InputError(
                    f"the vLLM server makes {theirs} tokens of an image, and the policy {len(own)}; start it "
                    f"on the same model, with --mm-processor-kwargs '{json.dumps(pixels.settings)}'"
                )
            places.append({"offset": start, "length": length})
        fields = [field for field, value in images[0].items() if value]
        joined = {field: {"image": [image[field]["image"][0] for image in images]} for field in fields}
        return joined | {"mm_placeholders": {"image": places}}

    def _draw(self, job: Job, features: _Features) -> Draw | Failure:
        views = job[0].views
        cached = [self._server_keeps_images and view in self._sent for view in views]
        draw = self._ask(job, _without(features, cached))
        if isinstance(draw, Failure) and any(cached):
            draw = self._ask(job, features)
            if isinstance(draw, Draw) and self._server_keeps_images:
                self._server_keeps_images = False  # TRL's client retries each miss for many seconds
                log.warning(
                    "The vLLM server no longer had an image that it was sent, so every turn now sends its "
                    "images again. Raise the server's --mm-processor-cache-gb, and give it a single engine."
                )
        if isinstance(draw, Draw):
            self._sent.update(views)
        return draw

    def _ask(self, job: Job, features: _Features) -> Draw | Failure:
        row, settings = job
        try:
            with _asking():
                reply = self._client.generate([list(row.ids)], [features], generation_kwargs=settings)
        except BackendError as error:
            return Failure(str(error))
        (ids,) = reply["completion_ids"]
        if not ids:  # how vLLM 0.26 reports an error in its engine
            return Failure("the vLLM server returned no token")
        steps = zip(ids, reply["logprob_token_ids"][0], reply["logprobs"][0], strict=True)
        values = (logprobs[listed.index(token)] for token, listed, logprobs in steps)
        # The server writes -9999 for minus infinity, and TRL's client None for NaN.
        return Draw(tuple(ids), tuple(float("nan") if v is None or v <= -9999 else v for v in values))


def _without(features: _Features, cached: Sequence[bool]) -> _Features:
    """The features with no tensors for the `cached` images, which the server finds by their hashes."""
    return features | {
        field: {"image": [None if known else own for own, known in zip(value["image"], cached, strict=True)]}
        for field, value in features.items()
        if field in _TENSORS
    }


def _bytes(image: _Features) -> int:
    return len(image["kwargs_data"]["image"][0])


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TRL's client raises a bare Exception
        raise BackendError(f"the vLLM server failed: {brief(error)[:300]}") from error
