"""The compilation steps, and those that users write."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends import genesys
from pmlang.backends.genesys import (
    GENESYS_CFG,
    compile_graph,
    define_genesys,
    hoist,
    initialize_program,
    pad_operands,
    tile,
)
from tests.backends.genesys.graphs import NARROW, compiled, convolution


def test_operand_types_follow_the_step(rng):
    with pm.Node(name="sum") as graph:
        pm.elem_add(pm.input("a", (1, 40, 3, 3)), pm.input("b", (1, 40, 3, 3)), pm.output("y"))
    hag = define_genesys(genesys.update_genesys_cfg_from_dtypes(dict(GENESYS_CFG), NARROW))
    feeds = {name: rng.integers(-7, 8, (1, 40, 3, 3)).astype("f") for name in "ab"}
    program = initialize_program(graph, hag, samples=[feeds])
    program.add_compilation_step("types", genesys.update_operand_dtypes, stage_kwargs={"dtype_map": NARROW})
    program.compile()
    (layer,) = program.emit("json_no_ops")["program"]
    assert [(each["name"], each["dtype"]) for each in layer["inputs"]] == [("op1", "FXP16"), ("op2", "FXP16")]
    np.testing.assert_allclose(program.simulate(feeds).outputs["y"], feeds["a"] + feeds["b"], atol=0.4)


def test_hoisting_removes_transfers():
    graph, hag = convolution((1, 512, 20, 20), (512, 512, 3, 3)), define_genesys()
    plain, hoisted = (compiled(graph, hag, pad_operands, tile, *more).simulate() for more in ([], [hoist]))
    assert hoisted.layers[0].transfers < plain.layers[0].transfers
    assert hoisted.dram_bytes < 0.8 * plain.dram_bytes and hoisted.cycles <= plain.cycles


def test_a_step_of_the_users_own_chooses_tiles(rng):
    graph, seen = convolution(), []
    feeds = {"x": rng.normal(size=(1, 40, 20, 20)).astype("f")}

    def three_rows(program, node, cdlt, log):
        log.append((node.name, cdlt.op_name))
        cdlt.tile |= {loop: 3 for loop, name in cdlt.names.items() if name == "OH"}
        cdlt.tile |= {loop: 1 for loop, name in cdlt.names.items() if name in ("KH", "IC")}
        return cdlt

    before = graph.func_hash()
    program = initialize_program(graph, define_genesys(GENESYS_CFG), samples=[feeds])
    program.add_compilation_step("tile", tile)
    program.add_compilation_step("rows", three_rows, dependencies=["tile"], stage_kwargs={"log": seen})
    program.compile()
    assert seen == [("first", "conv_relu")] and graph.func_hash() == before
    assert program.emit("json")["program"][0]["tile_splits"]["OH"] == 7
    usual = compile_graph(graph, samples=[feeds])
    np.testing.assert_array_equal(program.simulate(feeds).outputs["y"], usual.simulate(feeds).outputs["y"])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [({"OH": 2}, None), ({"OH": 2, "KH": 2}, "KH .* has 3 steps"), ({"OH": 20}, "takes 800 rows of VMEM")],
)
def test_a_tiler_of_the_users_own_is_checked(lengths, message):
    def cut(program, node, cdlt):
        cdlt.tile = {loop: lengths[name] for loop, name in cdlt.names.items() if name in lengths}
        return cdlt

    if message is None:
        assert len(compiled(convolution(), None, cut).simulate().layers[0].timeline()["compute"]) == 10
    else:
        with pytest.raises(pm.PmlangError, match=message):
            compiled(convolution(), None, cut)


def test_mistakes_with_steps():
    program = initialize_program(convolution(), define_genesys())
    with pytest.raises(TypeError, match="must be a function"):
        program.add_compilation_step("tile", "tile")
    with pytest.raises(pm.GraphError, match="depends on 'tile'"):
        program.add_compilation_step("hoist", hoist, dependencies=["tile"])
    with pytest.raises(pm.GraphError, match=r"call compile\(\) first"):
        program.emit("json")
    program.add_compilation_step("forgetful", lambda program, node, cdlt: None)
    with pytest.raises(pm.GraphError, match="'forgetful' must return its codelet"):
        program.compile()
