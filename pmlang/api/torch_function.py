"""`pm.to_pytorch`: a graph as a differentiable PyTorch function."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pmlang import lang as pm
from pmlang.api.targets import devices_for
from pmlang.backends.kernel.device import Device, Runner
from pmlang.errors import DTypeError, FeedError, LimitError, UnsupportedError
from pmlang.ir import Program, Role
from pmlang.ir.dtypes import Array, DType, is_python_number, python_dtype
from pmlang.lang.binding import default_outputs
from pmlang.lang.feeds import ArraySpec, find, on_host
from pmlang.lang.scope import detached
from pmlang.passes.grad import add_gradients, editable_copy, name_in, weighted_sum


def numpy_dtype(dtype: torch.dtype) -> DType:
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        raise DTypeError(f"pmlang has no type for {dtype}") from None


def to_numpy(value: Any) -> Any:
    """A tensor's values, shared with it if it is in ordinary memory. Anything else stays."""
    if not isinstance(value, torch.Tensor):
        return value
    try:
        return value.numpy(force=True)
    except TypeError:
        raise DTypeError(f"pmlang has no type for a {value.layout} tensor of {value.dtype}") from None


def to_pytorch(
    graph: pm.Node,
    outputs: str | pm.Node | Sequence[str | pm.Node] | None = None,
    target: str | Device = "auto",
) -> Function:
    """A function of tensors that takes part in autograd, and gives one tensor or a tuple.

    Give any variable by name, or the graph's inputs and then its states in order.
    """
    listed = (
        default_outputs(graph)
        if outputs is None
        else [outputs]
        if isinstance(outputs, str | pm.Node)
        else outputs
    )
    names = [name_in(graph, each) for each in listed]
    return Function(editable_copy(graph, names), names, devices_for(target))


class Function:
    """It compiles once for each set of shapes, types, and tensors that need a gradient."""

    def __init__(self, graph: pm.Node, outputs: Sequence[str], devices: Sequence[Device]) -> None:
        self.graph, self.outputs, self.devices = graph, outputs, devices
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
        feeds = {name: to_numpy(value) for name, value in given.items()}
        feeds = {name: each if is_python_number(each) else np.asarray(each) for name, each in feeds.items()}
        tracked = [
            name
            for name, each in given.items()
            if torch.is_grad_enabled() and getattr(each, "requires_grad", False)
        ]
        types = [
            (name, np.shape(each), getattr(each, "dtype", None) or python_dtype(each).name)
            for name, each in feeds.items()
        ]
        plans = self._plans.setdefault((*types, *tracked), [])
        plan = next((each for each in plans if each.serves(feeds)), None)
        if plan is None:
            plans.append(plan := _Plan(self, feeds, tracked))
        results = _Call.apply(
            plan,
            feeds,
            *(given[name] for name in tracked),
            *(v for k, v in given.items() if k not in tracked),
        )
        return results[0] if len(results) == 1 else results


class _Plan:
    """A forward program, and a backward one that reads what the forward one kept on the device."""

    def __init__(self, owner: Function, feeds: Mapping[str, Any], tracked: Sequence[str]) -> None:
        self.outputs, self.tracked, self._devices = owner.outputs, tracked, owner.devices
        self.lock = threading.Lock()
        binding = pm.to_program(owner.graph, self.outputs, feeds, assumed=None)
        results = binding.program.outputs
        self.seeds = {
            f"{name}:seed": name for name in self.outputs if tracked and results[name].dtype.kind == "f"
        }
        self.gradients: list[str] = []
        if self.seeds:
            graph = editable_copy(owner.graph)
            with detached(), graph:
                terms = []
                for seed, name in self.seeds.items():
                    flat = pm.reshape(find(graph, name), (results[name].size,))
                    terms.append(
                        weighted_sum(flat, pm.reshape(pm.input(seed, results[name].shape), flat.dims))
                    )
                self.gradients = [
                    each.name for each in add_gradients(graph, sum(terms[1:], terms[0]), tracked)
                ]
            specs = {
                seed: ArraySpec(results[name].shape, results[name].dtype) for seed, name in self.seeds.items()
            }
            binding = pm.to_program(graph, [*self.outputs, *self.gradients], {**feeds, **specs}, assumed=None)
        self._static = {name: np.copy(feeds[name]) for name in binding.static if name in feeds}
        self._defaults = binding.defaults
        self.forward, self.backward = self._cut(binding.program)
        self.kept = [each.name for each in self.backward.inputs if each not in binding.program.inputs]

    def serves(self, feeds: Mapping[str, Any]) -> bool:
        return all(np.array_equal(feeds[name], value) for name, value in self._static.items())

    def _cut(self, joint: Program) -> tuple[Program, Program]:
        roles = {each: role if role is Role.SCALAR else Role.DATA for each, role in joint.inputs.items()}
        forward = replace(joint, inputs=roles, outputs={name: joint.outputs[name] for name in self.outputs})
        early = forward.pruned().producers
        backward = Program(
            f"{joint.name}.backward",
            roles | dict.fromkeys(early, Role.DATA),
            tuple(each for each in joint.statements if each.out not in early),
            {name: joint.outputs[name] for name in self.gradients},
            joint.constants,
        ).pruned()
        kept = {f"kept:{each.name}": each for each in backward.inputs if each in early}
        return replace(forward, outputs={**forward.outputs, **kept}).pruned(), backward

    @cached_property
    def runners(self) -> list[Runner]:
        for device in self._devices:
            try:
                runners = [
                    device.compile(each, False) for each in (self.forward, self.backward) if each.outputs
                ]
                break
            except (UnsupportedError, LimitError):
                if device is self._devices[-1]:
                    raise
        for runner in runners:
            runner.hold({})
        return runners

    def values(self, program: Program, feeds: Mapping[str, Any]) -> dict[str, Array]:
        given = {**self._defaults, **feeds}
        return {each.name: on_host(given[each.name], each) for each in program.inputs if each.name in given}


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, feeds: Mapping[str, Any], *given: Any) -> tuple[torch.Tensor, ...]:
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        with plan.lock:
            keep = [f"kept:{name}" for name in plan.kept]
            results, kept = plan.runners[0].run(plan.values(plan.forward, feeds), plan.outputs, keep)
        ctx.plan, ctx.feeds, ctx.count = plan, feeds, len(given)
        ctx.kept = {name: kept[f"kept:{name}"] for name in plan.kept}
        ctx.save_for_backward(*tensors)  # so that PyTorch notices if one is changed in place
        return tuple(
            torch.from_numpy(results[name]).to(tensors[0].device if tensors else "cpu")
            for name in plan.outputs
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        plan, tensors = ctx.plan, ctx.saved_tensors
        by_output = dict(zip(plan.outputs, incoming))
        seeds = {seed: to_numpy(by_output[name]) for seed, name in plan.seeds.items()}
        with plan.lock:
            values = plan.values(plan.backward, ctx.feeds | seeds) | ctx.kept
            results, _ = plan.runners[1].run(values, plan.gradients, ())
        found = [
            torch.from_numpy(results[name]).to(each).reshape(each.shape)
            for name, each in zip(plan.gradients, tensors)
        ]
        return None, None, *found, *[None] * (ctx.count - len(found))
