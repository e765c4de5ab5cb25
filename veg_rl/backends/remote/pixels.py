"""Images in requests: encoded once as PNG, and identified by a hash of their content."""

import base64
import hashlib
import json
import os
import secrets
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from isal import isal_zlib
from PIL import Image

from veg_rl.images import IMAGE_BYTES, View

_ENCODED_BYTES = IMAGE_BYTES * 5 // 8
_NAMES = 2**16
# A small pool, because the allocator keeps freed memory for every thread that has held a large image.
_RENDERING = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "render")
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UP = 2  # the filter that stores each row less the one above


@cached(LRUCache(_ENCODED_BYTES, getsizeof=len), condition=threading.Condition())
def data_url(view: View) -> bytes:
    return _RENDERING.submit(_encode, view).result()


def _encode(view: View) -> bytes:
    return b"data:image/png;base64," + base64.b64encode(png(view.render()))


@cached(LRUCache(_NAMES), lock=threading.Lock())
def uuid(view: View) -> str:
    """vLLM trusts a cached uuid over the pixels sent with it, so the uuid is a hash of the pixels."""
    return hashlib.sha256(data_url(view)).hexdigest()[:32]


def json_chunks(body: Mapping[str, Any]) -> list[bytes]:
    """JSON in which each `View` is its data URL. Requests in flight share those bytes, and copy none."""
    marker, urls = secrets.token_hex(16), []

    def hold_place(view: View) -> str:
        urls.append(data_url(view))
        return marker

    first, *texts = json.dumps(body, default=hold_place).encode().split(marker.encode())
    return [first, *(chunk for pair in zip(urls, texts, strict=True) for chunk in pair)]


class Uploads:
    """Tracks which images a server has received, so that each is sent once even with many threads."""

    def __init__(self) -> None:
        self._sent: LRUCache[str, bool] = LRUCache(_NAMES)
        self._under_way: set[str] = set()
        self._changed = threading.Condition()

    @contextmanager
    def sending(self, views: Sequence[View]) -> Iterator[set[View]]:
        """Yield the views that the server already has. The caller must send the others."""
        names = {view: uuid(view) for view in views}
        with self._changed:
            self._changed.wait_for(lambda: self._under_way.isdisjoint(names.values()))
            known = {view for view, name in names.items() if self._sent.get(name)}
            new = {name for view, name in names.items() if view not in known}
            self._under_way |= new
        arrived = False
        try:
            yield known
            arrived = True
        finally:
            with self._changed:
                self._sent.update(dict.fromkeys(new, arrived))
                self._under_way -= new
                self._changed.notify_all()


def png(image: Image.Image) -> bytes:
    """Lossless, in 8-bit RGB, and about the size of Pillow's at its fastest setting."""
    rows = np.asarray(image if image.mode == "RGB" else image.convert("RGB")).reshape(image.height, -1)
    filtered = np.empty((image.height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0], filtered[0, 1:] = _UP, rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBBBBB", *image.size, 8, 2, 0, 0, 0)
    chunks = (b"IHDR", header), (b"IDAT", isal_zlib.compress(filtered.data)), (b"IEND", b"")
    parts = [_SIGNATURE]
    for kind, content in chunks:
        checksum = isal_zlib.crc32(content, isal_zlib.crc32(kind))
        parts += [struct.pack(">I", len(content)), kind, content, struct.pack(">I", checksum)]
    return b"".join(parts)
