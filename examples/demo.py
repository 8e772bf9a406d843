"""From a formula or a network to scalar dataflow, GPU kernels and a GeneSys program."""

from pathlib import Path

import numpy as np

import pmlang as pm
from pmlang.backends import genesys
from pmlang.cli.tables import format_genesys

FOLDER = Path("build/demo")
RNG = np.random.default_rng(0)


def scalar_dataflow():
    print("1. A regression step, lowered to scalar operations\n")
    with pm.Node(name="regression") as graph:
        m, rate = pm.parameter("m"), pm.parameter("rate", default=0.01)
        x, y, w = pm.input("x", shape=m), pm.input("y"), pm.state("w", shape=m)
        i = pm.index(0, m - 1, name="i")
        guess = pm.sum([i], (x[i] * w[i]).set_name("terms"), name="guess")
        step = (rate * (guess - y).set_name("error")).set_name("step")
        w[i] = (w[i] - (step * x[i]).set_name("change")).set_name("updated")
    print(graph)

    lowered = pm.Lower({})(pm.NormalizeGraph({"m": 1000})(graph))
    path = pm.pb_store(lowered, FOLDER)
    a, b = RNG.normal(size=(2, 1000))
    updated = pm.pb_load(path)("w", x=a, y=1.0, w=b)
    np.testing.assert_allclose(updated, b - 0.01 * (a @ b - 1) * a)
    print(f"\nWith m = 1000 it has {lowered.table.operation_count:,} operations, stored in {path}.")
    print("Reloaded and evaluated, it matches NumPy.")


def kernels(network, image):
    print("\n2. LeNet, as generated WGSL kernels\n")
    try:
        executable = pm.compile(network, target="gpu")
    except pm.DeviceError as error:
        print(f"There is no GPU adapter here, so the CPU runs it. ({error})")
        executable = pm.compile(network)
    else:
        if not executable.device.is_automatic:
            print("There is no GPU here, so a software adapter runs the kernels.")
    result, expected = executable(input=image)["output"], network("output", input=image)
    for kernel in executable.kernels:
        print(f"  {kernel.name}: {kernel.schedule}")
    error = np.abs(result - expected).max() / np.abs(expected).max()
    assert error < 1e-4, f"the kernels are off by {error}"
    print(f"\nOn {executable.device.name}, they match the reference evaluator to {error:.0e}.")


def accelerator(network, image):
    print("\n3. LeNet, compiled for GeneSys and simulated\n")
    program = genesys.compile_graph(network, samples=[{"input": image}])
    simulation = program.simulate({"input": image})
    print(format_genesys(simulation.report()))
    ours, exact = simulation.outputs["output"].ravel(), network("output", input=image).ravel()
    cosine = ours @ exact / np.linalg.norm(ours) / np.linalg.norm(exact)
    print(f"Its int8 result has a cosine similarity of {cosine:.4f} to the float one.")
    for name, kind in (("lenet.json", "json"), ("lenet.txt", "string_final")):
        program.save(FOLDER / name, kind)
    print(f"The JSON is in {FOLDER / 'lenet.json'}, and the listing in {FOLDER / 'lenet.txt'}.")


if __name__ == "__main__":
    scalar_dataflow()
    lenet = pm.models.BUILT_IN["lenet"]()
    sample = RNG.normal(size=lenet["input"].shape).astype(np.float32)
    kernels(lenet, sample)
    accelerator(lenet, sample)
