"""Timing models over a grid of accelerator designs."""

from pmlang.api.explore.results import Exploration
from pmlang.api.explore.sweep import explore

__all__ = ["Exploration", "explore"]
