"""An agent loop on the official `openai` client. It knows nothing of veg-rl."""

import base64
import io
import json
import re

from PIL import Image

TOOLS = [{"type": "function", "function": {"name": "image_zoom_in_tool", "parameters": {"type": "object"}}}]
OFFER = {"tools": TOOLS, "tool_choice": "none"}  # so a server with no parser of calls takes the tools


def picture(image):
    image.save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(question, image=None):
    shown = picture(image or Image.new("RGB", (200, 200)))
    return {"role": "user", "content": [shown, {"type": "text", "text": question}]}


def converse(client, model, image, question, stream, **request):
    """Zoom wherever the model asks, until it does not. Gives its last words and each reply's headers."""
    messages, headers = [asking(question, image)], []
    for _ in range(6):
        raw = client.chat.completions.with_raw_response.create(
            model=model,
            messages=messages,
            stream=stream,
            **request if "tools" in request else OFFER | request,
        )
        headers.append(raw.headers)
        pieces = (
            [chunk.choices[0].delta for chunk in raw.parse()] if stream else [raw.parse().choices[0].message]
        )
        text = "".join(piece.content or "" for piece in pieces)
        calls = [call.model_dump(exclude={"index"}) for piece in pieces for call in piece.tool_calls or ()]
        messages.append(
            {"role": "assistant", "content": text or None} | ({"tool_calls": calls} if calls else {})
        )
        box = re.search(r"(\d+), (\d+), (\d+), (\d+)", json.dumps(messages[-1]))
        if not box:
            return text, headers
        crop = picture(
            image.crop([int(value) * image.size[i % 2] // 1000 for i, value in enumerate(box.groups())])
        )
        messages.append(
            {"content": [crop]} | ({"role": "tool", "tool_call_id": "1"} if calls else {"role": "user"})
        )
    return None, headers
