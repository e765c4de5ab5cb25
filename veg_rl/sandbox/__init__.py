"""Runs the programs that a model writes, with no network and no way out of their folder."""

from veg_rl.sandbox.host import Sandbox

__all__ = ["Sandbox"]
