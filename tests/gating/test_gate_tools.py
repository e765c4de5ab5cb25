"""A gate for a model that calls a user's function, on items with two images."""

import json
from dataclasses import replace

import httpx
import pytest
from agents import OFFER, asking
from PIL import Image
from proxies import proxying
from pytest import approx
from scouts import DIALECT, MIX, Scout, ServedScout, write_items
from scripted import MARK_BOX, OPTIONS, call
from servers import serving

from veg_rl import InputError
from veg_rl.audit import run_audit
from veg_rl.data import load_samples
from veg_rl.gating import GatedAgent, evaluate_gate, train_gate
from veg_rl.images import Photo


def ocr(crop):
    return "mark" if crop.getpixel((9, 9))[2] == 255 else "wall"


TOOLS = {"ocr": ocr}


class Reader(Scout):
    """The scout, which calls `ocr` on the second image where it would zoom."""

    def _reply(self, request, serve):
        messages = request.conversation.messages
        texts = [message.parts[0] for message in messages if message.role == "tool"]
        reply = serve(request, messages[1].parts[-1], len(texts), texts.count("mark"))
        calls = getattr(reply, "text", None) == call()
        return replace(reply, text=call(source=1).replace("image_zoom_in_tool", "ocr")) if calls else reply


def marked(index):
    image = Image.new("RGB", (200, 200), (index % 256, index // 256, 1))
    image.paste((0, 0, 255), MARK_BOX)
    return image


def items(folder, kinds, first=0):
    return [
        replace(s, question=replace(s.question, more_photos=(Photo.saved(marked(index), folder),)))
        for index, s in enumerate(load_samples(write_items(folder, kinds, first)), first)
    ]


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    options = {"dialect": DIALECT, "tools": TOOLS, "levels": "step", "counterfactuals": 2, "skip_check": True}
    run_audit(Reader(), items(folder / "items", MIX * 44), folder / "run", **options)
    return train_gate(folder / "run", folder / "gate", budget=0.05)


def test_it_leaves_only_the_calls_that_are_needed(gate, tmp_path):
    figures = evaluate_gate(gate, Reader(), items(tmp_path, MIX * 2, 1000), tools=TOOLS, skip_check=True)
    assert (figures["calls_saved"], figures["acc_change"]) == approx((2 / 3, 0))
    with GatedAgent(gate, Reader(), tools=TOOLS) as agent:
        response = agent.ask([Image.new("RGB", (200, 200)), marked(0)], "slow 2 way?", OPTIONS)
    assert (response.answer, [own.printed for own in response.trajectory.calls]) == ("C", ["mark"] * 2)
    with pytest.raises(InputError, match="give its function as --tool ocr="):
        GatedAgent(gate, Reader())


def test_the_proxy_judges_a_question_with_several_images(gate):
    message = asking("knows 1 way?\nA. north\nB. south\nC. east\nD. west")
    message["content"] = message["content"][:1] + message["content"]
    assert json.dumps(message).count('"type": "image_url"') == 2
    with serving(ServedScout()) as upstream, proxying(gate, upstream.url) as url:
        reply = httpx.post(
            f"{url}/v1/chat/completions",
            json={"model": "scout", "messages": [message], **OFFER},
            trust_env=False,
        )
    assert reply.headers["x-veg-gate-decision"] == "answer"
    assert reply.json()["choices"][0]["message"]["content"] == "<answer>B</answer>"
