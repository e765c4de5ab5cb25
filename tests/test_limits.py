"""What is too large is refused by name, and what users really bring is not."""

import base64
import io
import json
import struct
import zlib

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from scripted import call, write_items
from servers import serving
from speakers import Fixed

from veg_rl import BackendError, InputError
from veg_rl.agent import load_dialect
from veg_rl.audit import run_audit
from veg_rl.data import load_samples


def row(**more):
    return {"image": "a.png", "question": "Which?", "options": ["x", "y"], "answer": "A"} | more


def test_an_8k_photograph_inside_its_row_is_normal(tmp_path):
    Image.new("RGB", (7680, 4320)).save(jpeg := io.BytesIO(), "JPEG")
    (tmp_path / "items.jsonl").write_text(json.dumps(row(image=base64.b64encode(jpeg.getvalue()).decode())))
    assert load_samples(tmp_path / "items.jsonl")[0].question.photo.size == (7680, 4320)


@pytest.mark.parametrize("side", [16_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_of_too_many_pixels_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(png := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png.getvalue()[24:29]
    (tmp_path / "a.png").write_bytes(
        png.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png.getvalue()[33:]
    )
    (tmp_path / "items.jsonl").write_text(json.dumps(row()))
    with pytest.raises(InputError, match=r"line 1: .*over the limit of 250,000,000 pixels"):
        load_samples(tmp_path / "items.jsonl")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "quoted.csv", "a.parquet"])
def test_a_row_that_is_too_long(tmp_path, monkeypatch, name):
    monkeypatch.setattr("veg_rl.data.formats.ROW_CHARACTERS", 100_000)
    path, long = tmp_path / name, "x" * 400_000
    texts = {"a.jsonl": json.dumps(row(question=long)), "a.csv": f"image,question,answer\na.png,{long},A\n"}
    path.write_text(texts.get(name, 'image,question,answer\na.png,"' + "x\n" * 100_000 + '",A\n'))
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row(question=long)]), path)
    with pytest.raises(InputError, match=rf"{name}, (line|row) \d: the row is over the limit"):
        load_samples(path)


@pytest.mark.parametrize("depth", [65, 100_000])
def test_nesting(tmp_path, depth):
    nest = "[" * depth + "]" * depth
    (tmp_path / "a.jsonl").write_text(f'{json.dumps(row())[:-1]}, "more": {nest}}}')
    (tmp_path / "a.yaml").write_text(f"name: {nest}")
    for load, name in ((load_samples, "a.jsonl"), (load_dialect, "a.yaml")):
        with pytest.raises(InputError, match=f"{name}.*nested too deeply; the limit is 64"):
            load(tmp_path / name)


def test_yaml_whose_aliases_multiply(tmp_path):
    lines = ["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))]
    (tmp_path / "a.yaml").write_text("\n".join(lines))
    with pytest.raises(InputError, match="over the limit of 1,048,576 values"):
        load_dialect(tmp_path / "a.yaml")


@pytest.mark.parametrize("limit", ["endpoint.REPLY_BYTES", "served.REPLY_CHARACTERS"])
def test_a_reply_that_is_too_long_fails_its_item(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"veg_rl.backends.remote.{limit}", 50_000)
    model = Fixed(lambda chat: "x" * 60_000 if len(chat.images) == 2 else call())
    with serving(model, "chat") as server, pytest.raises(BackendError, match="reply is over the limit"):
        run_audit(
            "m",
            write_items(tmp_path, ["uses"]),
            tmp_path / "run",
            dialect="qwen3-vl",
            base_url=server.url,
            skip_check=True,
        )


def test_half_a_character_is_refused_in_a_dialect_and_two_halves_are_joined(tmp_path):
    (tmp_path / "a.yaml").write_text(json.dumps({"format_version": 1, "extends": "plain", "name": "🔍"}))
    assert load_dialect(tmp_path / "a.yaml").name == "🔍"
    (tmp_path / "a.yaml").write_text(json.dumps({"format_version": 1, "extends": "plain", "name": "\ud800"}))
    with pytest.raises(InputError, match="not valid YAML"):
        load_dialect(tmp_path / "a.yaml")


def test_half_a_character_in_a_reply_does_not_end_the_run(tmp_path):
    with serving(Fixed(lambda chat: "\ud800 <answer>A</answer>"), "bare") as server:
        data = write_items(tmp_path, ["uses"])
        summary = run_audit(
            "m", data, tmp_path / "run", dialect="qwen3-vl", base_url=server.url, skip_check=True
        )
    assert summary["policy"]["acc_tool"] == 1
