"""From an exported module to a graph: its inputs, its weights, its results and what it assumed of sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from pmlang import lang as pm
from pmlang import ops
from pmlang.frontends.aten.calls import Symbolic, call, cast, expanded, expression, numpy_dtype, to_numpy
from pmlang.frontends.aten.exporting import ROOT, Argument
from pmlang.frontends.aten.layers import TRAINING_ADVICE
from pmlang.frontends.aten.translation import (
    RANDOM,
    Translation,
    is_library,
    is_translated,
    operator_name,
    unsupported_error,
)
from pmlang.lang.scope import listed
from pmlang.lang.sizes import checked_size

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def import_program(name: str, program: ExportedProgram, arguments: Sequence[Argument]) -> pm.Node:
    traced, signature = program.graph, program.graph_signature
    returned = list(zip(signature.output_specs, traced.output_node().args[0]))
    results = [x for spec, x in returned if spec.kind is OutputKind.USER_OUTPUT]
    written = {spec.target: x for spec, x in returned if spec.kind in _MUTATIONS}
    written = {key: x for key, x in written.items() if not key.endswith(".num_batches_tracked")}
    asserted = [node.args[0] for node in traced.nodes if operator_name(node) == "_assert_scalar"]
    _keep_only(traced, [*results, *written.values(), *asserted])
    if missing := [node for node in traced.nodes if not is_translated(node)]:
        draws = any(operator_name(node) in RANDOM for node in missing)
        raise unsupported_error(missing, "import", f"if that is dropout, {TRAINING_ADVICE}" * draws)

    placeholders = list(zip(signature.input_specs, traced.find_nodes(op="placeholder")))
    inputs = dict(zip((node for spec, node in placeholders if spec.kind is InputKind.USER_INPUT), arguments))
    translation, states = Translation(name), {}
    with translation.building():
        _add_inputs(translation, inputs)
        weights = program.state_dict | program.constants
        for spec, node in placeholders:
            if node not in inputs and (node.users or spec.target in written):
                state = _weight(translation, spec, weights[spec.target])
                translation.values[node] = states[spec.target] = state
        translation.run(program.graph_module)
        _add_results(translation, results, _checks(translation, [*inputs], asserted))
        _write_states(translation, {states[key]: translation.values[x] for key, x in written.items()})
        translation.name_nodes(_module_of)
    return translation.graph


def _keep_only(graph: fx.Graph, needed: Sequence[Any]) -> None:
    """Remove what no result depends on, and so PyTorch's own assertions."""
    graph.output_node().args = (tuple(needed),)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def _add_inputs(translation: Translation, inputs: dict[fx.Node, Argument]) -> None:
    named = []
    for node, argument in inputs.items():
        if isinstance(example := node.meta["val"], torch.Tensor):
            named += [(size, argument.size_name(axis)) for axis, size in enumerate(example.shape)]
        else:
            named.append((example, argument.name))
    translation.sizes.declare(named)
    for node, argument in inputs.items():
        if isinstance(node.meta["val"], torch.Tensor):
            translation.values[node] = translation.variable(pm.input, argument.name, node.meta["val"])


def _weight(translation: Translation, spec: Any, tensor: torch.Tensor) -> Any:
    """A state, unless it is a number that `forward` made into a tensor, or is empty."""
    if (
        spec.kind is InputKind.CONSTANT_TENSOR
        and not (tensor.ndim and tensor.numel())
        and "lifted_tensor" in spec.target
    ):
        return cast(numpy_dtype(tensor.dtype), expanded(tensor.sum().item(), tensor.shape))
    settings: dict[str, Any] = {}
    if tensor.is_meta:
        settings["unavailable"] = "the module was on the meta device"
    else:
        settings["init_value"] = to_numpy(tensor).copy()
    if spec.kind is not InputKind.PARAMETER or not tensor.requires_grad:
        settings["trainable"] = False
    return translation.variable(pm.state, spec.target.removeprefix(ROOT), tensor, **settings)


def _checks(
    translation: Translation, inputs: Sequence[fx.Node], asserted: Sequence[fx.Node]
) -> list[pm.Node]:
    """At sizes where `forward` would have gone another way than for the example, a call must fail."""
    sizes, checks = translation.sizes, []
    examples = [node.meta["val"] for node in inputs]
    free = [size for x in examples for size in getattr(x, "shape", [x]) if isinstance(size, Symbolic)]
    conditions = [*(_guards(free[0].node.shape_env) if free else ())]
    conditions += [expression(node.meta["val"]) for node in asserted if isinstance(node, fx.Node)]
    for condition in dict.fromkeys(conditions):
        if sizes.are_known(condition) and (holds := sizes.of(condition)) is not True:
            message = f"the module was imported for sizes where {sizes.text(condition)}"
            checks.append(checked_size(0, holds, message))
    return checks


def _guards(environment: Any) -> Iterator[sympy.Basic]:
    """Those by which PyTorch and `transformers` only choose a faster way for sizes 0 and 1 are left out."""
    for guard in environment.guards:
        condition, path = environment.replace(guard.expr), getattr(guard.sloc.framework_loc, "filename", "")
        excludes_small = isinstance(condition, sympy.Ne | sympy.Gt | sympy.Ge) and condition.rhs in (0, 1, 2)
        if not (excludes_small and is_library(path, "torch", "transformers", "pmlang")):
            yield condition


def _add_results(translation: Translation, results: Sequence[Any], checks: list[pm.Node]) -> None:
    names = [f"output_{position}" if position else "output" for position in range(len(results))]
    translation.graph.kwargs["outputs"] = names
    for name, result in zip(names, fx.map_arg(results, translation.value)):
        translation.add_output(result, name).latest.dependencies += checks


def _write_states(translation: Translation, new_values: dict[pm.state, Any]) -> None:
    """Every new value is read before any state changes, as one state's may be another's old one."""
    read = [call(ops.tensor_copy, x) if isinstance(x, pm.state) else x for x in new_values.values()]
    with listed():
        for state, value in zip(new_values, read):
            state.write(value)


def _module_of(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path.startswith(ROOT)]
    return paths[-1].removeprefix(ROOT) if paths else ""
