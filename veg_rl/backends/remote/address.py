"""A server's URL and credentials. The credentials must never appear in logs or errors."""

import base64
import os
import re
from contextlib import suppress
from urllib.parse import quote_plus

import httpx

from veg_rl.errors import InputError

_OPENAI = httpx.URL("https://api.openai.com")


class Address:
    def __init__(self, base_url: str, key_variable: str, *, or_openai_key: bool = True) -> None:
        url = _parse(base_url.strip())
        self.key_variable = key_variable
        self.query = url.params
        self.loopback = url.host in ("localhost", "127.0.0.1", "::1")
        path = url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self.root = f"{url.scheme}://{url.netloc.decode()}{path}"

        key = read_key(key_variable) or (
            read_key("OPENAI_API_KEY") if or_openai_key and _is_openais(url) else ""
        )
        login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
        authorization = f"Basic {login}" if login else f"Bearer {key}" if key else None
        self.headers = {"Authorization": authorization} if authorization else {}
        in_query = [value for _, value in url.params.multi_items()]
        secrets = {key, login, url.password or url.username, *in_query, *map(quote_plus, in_query)} - {""}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def redact(self, text: str) -> str:
        """Hide the credentials in a text. Servers often quote a refused key in their errors."""
        for secret in self._secrets:
            # A short dummy key such as `x` is hidden only where it is a whole word.
            pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        return text


def _is_openais(url: httpx.URL) -> bool:
    """Whether OPENAI_API_KEY is meant for this server. The variable is often set for other programs."""
    homes = [_OPENAI]
    with suppress(InputError):
        homes.append(_parse(os.environ.get("OPENAI_BASE_URL", "").strip()))
    return any((url.scheme, url.host, url.port) == (home.scheme, home.host, home.port) for home in homes)


def _parse(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        # With a stray `/`, `?` or `#` in a password, part of it would be parsed as the host.
        sound = "@" not in url.path + url.fragment and (url.port or 0) < 2**16
        if sound and url.scheme in ("http", "https") and url.host:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    raise InputError("the server's URL is not valid; it should look like http://localhost:8000/v1")


def read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a character that cannot be sent in a header")
    return key
