"""vLLM as TRL drives it, played by transformers, with the traps that matter to training.

Its weights are its own. A prompt that it has seen keeps the weights of that time until the prefix cache
is reset, and so does an image until the encoder cache is.
"""

import base64
import io
import json
import threading
from types import SimpleNamespace as Bag

import httpx
import tiny
import torch
from PIL import Image
from safetensors.torch import load_file


class Engine:
    def __init__(self, model, max_model_len, **_):
        self.model, self.processor = tiny.load(model)
        self.weights = {name: p.detach().clone() for name, p in self.model.named_parameters()}
        self.prefixes, self.features, self.outputs, self.asleep = {}, {}, [], set()
        self.model_config = Bag(max_model_len=max_model_len)
        executor = Bag(driver_worker=Bag(model_runner=Bag(model=self, reload_weights=self.reload_weights)))
        self.llm_engine = Bag(model_executor=executor, reset_encoder_cache=self.features.clear)

    def parameters(self):
        return self.weights.values()

    def load_weights(self, named):
        assert "weights" not in self.asleep
        for name, tensor in named:
            assert tensor.shape == self.weights[name].shape
            self.weights = self.weights | {name: tensor.detach().clone()}

    def reload_weights(self, weights_iterator, is_checkpoint_format):
        self.load_weights(weights_iterator)

    def reset_prefix_cache(self):
        self.prefixes.clear()
        return True

    def reset_mm_cache(self):
        """It holds pixels, which no weight has touched."""

    def sleep(self, level):
        self.asleep = {"weights", "kv_cache"}
        self.weights = {name: tensor * torch.nan for name, tensor in self.weights.items()}

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def process(self, images, settings):
        text = [self.processor.image_token] * len(images)
        nested = [[image] for image in images]
        return self.processor(text=text, images=nested, add_special_tokens=False, **settings)["input_ids"]

    def enqueue(self, prompts, params, **_):
        (prompt,) = prompts
        images, settings = prompt["multi_modal_data"]["image"], prompt.get("mm_processor_kwargs", {})
        expansions, placeholder = iter(self.process(images, settings)), self.processor.image_token_id
        ids = [
            t
            for one in prompt["prompt_token_ids"]
            for t in (next(expansions) if one == placeholder else [one])
        ]
        said, logprobs = self.sample(ids, images, settings, params)
        listed = [{token: Bag(logprob=value)} for token, value in zip(said, logprobs, strict=True)]
        reply = Bag(token_ids=said, logprobs=listed, finish_reason="stop")
        self.outputs.append(Bag(prompt_token_ids=ids, num_cached_tokens=0, outputs=[reply]))

    def wait_for_completion(self, use_tqdm):
        done, self.outputs = self.outputs, []
        return done

    @torch.no_grad()
    def sample(self, ids, images, settings, params):
        assert not self.asleep and not torch.is_autocast_enabled("cpu")
        pictures = tuple(image.tobytes() for image in images)
        seen = self.features.setdefault(pictures[0], self.weights)
        current = {name: (seen if "vision" in name else self.weights)[name] for name in self.weights}
        self.model.load_state_dict(self.prefixes.setdefault((tuple(ids), pictures), current), strict=False)

        pixels = self.processor.image_processor([images], return_tensors="pt", **settings)
        said, logprobs, generator = [], [], torch.Generator().manual_seed(params["seed"])
        while True:
            logits = self.model(torch.tensor([ids + said]), **pixels).logits[0, -1]
            for token, bias in params["logit_bias"].items():
                logits[int(token)] += bias
            scores = (logits / params["temperature"]).log_softmax(-1)
            said.append(scores.exp().multinomial(1, generator=generator).item())
            logprobs.append(scores[said[-1]].item())
            stopped = params["stop"] and params["stop"] in self.processor.decode(said)
            if stopped or said[-1] in params["stop_token_ids"] or len(said) == params["max_tokens"]:
                return said, logprobs


class Server:
    """The same engine behind the routes that TRL's client calls."""

    def __init__(self, folder, settings, logprobs_mode="processed_logprobs"):
        self.folder, self.settings = folder, settings
        self.config = {"max_model_len": 1024, "logprobs_mode": logprobs_mode}
        self.engine = Engine(folder, 1024)
        self.cached, self.received = {}, []  # images by hash; the hash of each whose pixels came
        self.miss = None  # if set, it keeps no image, and this is its reply when one is asked for

    def answer(self, route, body):
        match route:
            case "/v1/models":
                return {"data": [{"id": "policy"}]}
            case "/server_info":
                return {"vllm_config": {"model_config": self.config, "lora_config": None}}
            case "/collective_rpc":
                self.engine.load_weights(load_file(self.folder / "sent").items())
            case "/reset_prefix_cache":
                return {"success": self.engine.reset_prefix_cache()}
            case "/reset_encoder_cache":
                self.engine.features.clear()
            case "/reset_mm_cache":
                self.cached.clear()
            case "/v1/chat/completions/render":
                (part,) = body["messages"][0]["content"]
                data = part["image_url"]["url"].partition(",")[2]
                (ids,) = self.engine.process([decoded(data)], self.settings)
                fields = {"kwargs_data": data, "mm_placeholders": {"offset": 3, "length": len(ids)}}
                fields |= {"mm_hashes": str(hash(data)), "mm_metadata": "grid"}
                return {"features": {name: {"image": [value]} for name, value in fields.items()}}
            case "/inference/v1/generate":
                return self.generate(body["token_ids"], body["features"], body["sampling_params"])
            case _:
                assert route == "/health"
        return None

    def generate(self, ids, features, params):
        places = features["mm_placeholders"]["image"]
        covered = [place["offset"] + step for place in places for step in range(place["length"])]
        assert covered == [
            at for at, token in enumerate(ids) if token == self.engine.processor.image_token_id
        ]
        images = []
        for name, data, metadata in zip(
            *(features[field]["image"] for field in ("mm_hashes", "kwargs_data", "mm_metadata")), strict=True
        ):
            assert data or not metadata, "vLLM refuses metadata that comes without its pixels"
            if data:
                self.received.append(name)
                self.cached[name] = decoded(data)
            elif self.miss:
                return self.miss
            images.append(self.cached[name])
        said, logprobs = self.engine.sample(ids, images, self.settings, params)
        content = [
            {"token": f"token_id:{token}", "token_id": token, "logprob": value, "top_logprobs": []}
            for token, value in zip(said, logprobs, strict=True)
        ]
        return {"choices": [{"token_ids": said, "logprobs": {"content": content}}]}

    def listen(self, patch):
        """TRL's client uses `requests`, which comes with vLLM. Here httpx plays it, with no socket."""
        lock = threading.Lock()

        def handle(request):
            with lock:
                reply = self.answer(request.url.path, json.loads(request.read() or "{}"))
            return httpx.Response(500 if reply and "error" in reply else 200, json=reply)

        session = httpx.Client(transport=httpx.MockTransport(handle))
        session.mount = lambda *_: None
        names = {
            "requests": Bag(Session=lambda: session, get=session.get),
            "Retry": dict,
            "HTTPAdapter": dict,
        }
        for name, value in (names | {"is_requests_available": lambda: True}).items():
            patch.setattr(f"trl.generation.vllm_client.{name}", value, raising=False)


def decoded(data):
    return Image.open(io.BytesIO(base64.b64decode(data))).convert("RGB")


def install(patch):
    """TRL's own integration still runs. Only what it imports from vLLM is replaced."""
    tiny.stand_in_for_vllm(patch)
    patch.setattr("veg_rl.rewards.grpo.config.import_vllm", lambda: None)
    patch.setattr("trl.generation.vllm_generation.LLM", Engine, raising=False)
    for module in ("vllm_generation", "vllm_client"):
        patch.setattr(f"trl.generation.{module}.is_vllm_available", lambda min_version=None: not min_version)
