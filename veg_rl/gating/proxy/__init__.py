"""The gate as an OpenAI-compatible proxy. It keeps no conversation: each request carries its own history."""

from veg_rl.gating.proxy.app import make_proxy, serve_gate

__all__ = ["make_proxy", "serve_gate"]
