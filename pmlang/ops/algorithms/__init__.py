"""Algorithms from beyond deep learning. One that iterates takes a step on its state at each call."""

# ruff: noqa: F403
from pmlang.ops.algorithms.control import *
from pmlang.ops.algorithms.finance import *
from pmlang.ops.algorithms.learners import *
from pmlang.ops.algorithms.networks import *
from pmlang.ops.algorithms.signals import *
