"""`pm.to_pytorch`: a graph as a differentiable PyTorch function."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.api.state import type_of
from pmlang.api.targets import compile_with_fallback, devices_for, on_first_able
from pmlang.backends.planning.device import Device, Runner
from pmlang.errors import FeedError, UnsupportedError
from pmlang.frontends.pytorch import importing_torch
from pmlang.ir import Program, Role, Tensor
from pmlang.ir.dtypes import Array, is_python_number
from pmlang.lang.binding import default_outputs
from pmlang.lang.feeds import ArraySpec, find, on_host
from pmlang.lang.scope import detached
from pmlang.passes.grad import add_gradients, editable_copy, name_in, weighted_sum

with importing_torch("to_pytorch"):
    import torch

    from pmlang.frontends.aten.calls import from_numpy, to_numpy


def to_pytorch(
    graph: pm.Node,
    outputs: str | pm.Node | Sequence[str | pm.Node] | None = None,
    target: str | Device = "auto",
) -> Function:
    """A function of tensors that takes part in autograd, and gives one tensor or a tuple.

    Give any variable by name, or the graph's inputs and then its states in order.
    """
    wanted = default_outputs(graph) if outputs is None else outputs
    names = [name_in(graph, key) for key in ([wanted] if isinstance(wanted, str | pm.Node) else wanted)]
    return Function(editable_copy(graph, names), names, devices_for(target))


class Function:
    """It compiles once for each set of shapes, types, and tensors that need a gradient."""

    def __init__(self, graph: pm.Node, outputs: Sequence[str], devices: Sequence[Device]) -> None:
        self._graph, self._outputs, self._devices = graph, outputs, devices
        variables = [
            (name, node)
            for kind in (pm.input, pm.state)
            for name, node in graph.nodes.items()
            if isinstance(node, kind)
        ]
        for name, node in variables:
            if node.latest is not node:
                raise UnsupportedError(f"a PyTorch function keeps no state, but the graph writes '{name}'")
        self._order = [name for name, _ in variables]
        self._plans: dict[Hashable, list[_Plan]] = {}

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if len(args) > len(self._order) or not named.keys().isdisjoint(self._order[: len(args)]):
            raise FeedError(f"the graph takes {', '.join(self._order)}, each once")
        given = dict(zip(self._order, args)) | named
        is_tracking = torch.is_grad_enabled()
        tracked = [name for name, x in given.items() if is_tracking and getattr(x, "requires_grad", False)]
        feeds = {name: _as_feed(value, is_kept=bool(tracked)) for name, value in given.items()}
        plan = self._plan(feeds, tracked)
        untracked = [value for name, value in given.items() if name not in tracked]
        results = dict(zip(plan.outputs, _Call.apply(plan, feeds, *map(given.get, tracked), *untracked)))
        listed = tuple(results[name] for name in self._outputs)
        return listed[0] if len(listed) == 1 else listed

    def _plan(self, feeds: Mapping[str, Any], tracked: Sequence[str]) -> _Plan:
        types = [(name, type_of(value)) for name, value in feeds.items()]
        plans = self._plans.setdefault((*types, *tracked), [])
        plan = next((plan for plan in plans if plan.serves(feeds)), None)
        if plan is None:
            plans.append(plan := _Plan(self._graph, self._outputs, feeds, tracked, self._devices))
        return plan


def _as_feed(value: Any, is_kept: bool) -> Any:
    """PyTorch notices if a tensor changes before the backward pass. Any other array is kept as a copy."""
    if isinstance(value, torch.Tensor) or is_python_number(value):
        return to_numpy(value)
    return np.array(value) if is_kept else np.asarray(value)


def _seed(output: str) -> str:
    """The name of the input that holds an output's gradient."""
    return f"{output}:seed"


def _add_backward_pass(graph: pm.Node, seeded: Mapping[str, Tensor], tracked: Sequence[str]) -> list[str]:
    """Give a graph a seed for each of some outputs, and the gradients, whose names are returned."""
    with detached(), graph:
        terms = []
        for name, result in seeded.items():
            pair = find(graph, name), pm.input(_seed(name), result.shape)
            terms.append(weighted_sum(*(pm.reshape(member, (result.size,)) for member in pair)))
        return [gradient.name for gradient in add_gradients(graph, sum(terms[1:], terms[0]), tracked)]


class _Plan:
    """A forward program, and a backward one that reads what the forward one kept on the device."""

    def __init__(
        self,
        graph: pm.Node,
        outputs: Sequence[str],
        feeds: Mapping[str, Any],
        tracked: Sequence[str],
        devices: Sequence[Device],
    ) -> None:
        self.outputs, self._devices, self.lock = list(dict.fromkeys(outputs)), devices, threading.Lock()
        binding = pm.to_program(graph, self.outputs, feeds, assumed=None)
        results = {name: binding.program.outputs[name] for name in self.outputs}
        seeded = {name: result for name, result in results.items() if tracked and result.dtype.kind == "f"}
        self.gradients: list[str] = []
        if seeded:
            graph = editable_copy(graph)
            self.gradients = _add_backward_pass(graph, seeded, tracked)
            specs = {_seed(name): ArraySpec(seed.shape, seed.dtype) for name, seed in seeded.items()}
            binding = pm.to_program(graph, [*self.outputs, *self.gradients], {**feeds, **specs}, assumed=None)
        self._static = {name: np.copy(feeds[name]) for name in binding.static if name in feeds}
        self._defaults = binding.defaults
        self.forward, self.backward = self._forward_and_backward(binding.program)
        self.kept = [tensor.name for tensor in self.backward.inputs if tensor not in binding.program.inputs]

    def serves(self, feeds: Mapping[str, Any]) -> bool:
        return all(np.array_equal(feeds[name], value) for name, value in self._static.items())

    def _forward_and_backward(self, joint: Program) -> tuple[Program, Program]:
        roles = {tensor: role if role is Role.SCALAR else Role.DATA for tensor, role in joint.inputs.items()}
        forward = replace(joint, inputs=roles, outputs={name: joint.outputs[name] for name in self.outputs})
        needed = {tensor for step in forward.pruned().steps for tensor in step.results}
        # A Loop that runs forwards also fills the tapes of its reversal.
        early = dict.fromkeys(
            tensor for step in joint.steps if not needed.isdisjoint(step.results) for tensor in step.results
        )
        backward = Program(
            f"{joint.name}.backward",
            roles | dict.fromkeys(early, Role.DATA),
            tuple(step for step in joint.steps if step.results[0] not in early),
            {name: joint.outputs[name] for name in self.gradients},
            joint.constants,
        ).pruned()
        kept = {f"kept:{tensor.name}": tensor for tensor in backward.inputs if tensor in early}
        return replace(forward, outputs={**forward.outputs, **kept}).pruned(), backward

    @cached_property
    def runners(self) -> list[Runner]:
        programs = [direction for direction in (self.forward, self.backward) if direction.outputs]
        runners = on_first_able(
            self._devices,
            self.forward,
            lambda device: [compile_with_fallback(device, program, False) for program in programs],
        )
        for runner in runners:
            runner.hold({})
        return runners

    def values(self, program: Program, feeds: Mapping[str, Any]) -> dict[str, Array]:
        given = {**self._defaults, **feeds}
        return {
            tensor.name: on_host(given[tensor.name], tensor)
            for tensor in program.inputs
            if tensor.name in given
        }


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, feeds: Mapping[str, Any], *given: Any) -> tuple[torch.Tensor, ...]:
        tensors = [tensor for tensor in given if isinstance(tensor, torch.Tensor)]
        with plan.lock:
            keep = [f"kept:{name}" for name in plan.kept]
            results, kept = plan.runners[0].run(plan.values(plan.forward, feeds), plan.outputs, keep)
        ctx.plan, ctx.feeds, ctx.count = plan, feeds, len(given)
        ctx.kept = {name: kept[f"kept:{name}"] for name in plan.kept}
        ctx.save_for_backward(*tensors)  # so that PyTorch notices if one is changed in place
        return tuple(
            from_numpy(results[name]).to(tensors[0].device if tensors else "cpu") for name in plan.outputs
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        plan, tensors = ctx.plan, ctx.saved_tensors
        seeds = {_seed(name): to_numpy(gradient) for name, gradient in zip(plan.outputs, incoming)}
        with plan.lock:
            values = plan.values(plan.backward, ctx.feeds | seeds) | ctx.kept
            results, _ = plan.runners[1].run(values, plan.gradients, ())
        found = [
            from_numpy(results[name]).to(gradient).reshape(gradient.shape)
            for name, gradient in zip(plan.gradients, tensors)
        ]
        return None, None, *found, *[None] * (ctx.count - len(found))
