"""Write a seeded set of lattice fixtures, or replay any such set and report its errors.

python examples/lattice_fixtures.py write FOLDER --cases 16 --seed 7 --train-steps 4
python examples/lattice_fixtures.py replay FOLDER.tar.gz --target cpu
"""

import argparse
import gzip
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import pmlang as pm

sp = pm.sparse
PAIRS = {"stride": (2, 1, 1)}
ACTIVATIONS = ["relu", "leaky_relu", "sigmoid", "tanh", "silu", "softplus", "gelu"]


class Draws:
    """One case's data, weights and layers. The same seed draws the same again."""

    def __init__(self, seed):
        self.rng, self.feeds, self.ops = np.random.default_rng(seed), {}, []
        self.batches, self.weights = self.count(1, 3), 0

    def count(self, least=2, most=8):
        return int(self.rng.integers(least, most + 1))

    def pick(self, options):
        self.ops.append(choice := options[self.rng.integers(len(options))])
        return choice

    def input(self, name, values, rows=1):
        self.feeds[name] = values
        return pm.input(name, (rows, *values.shape[1:]), dtype=values.dtype)

    def weight(self, *shape):
        self.weights += 1
        return pm.state(f"w{self.weights}", self.rng.normal(0, 0.5, shape).astype(np.float32))

    def sites(self, shape=(5, 3, 3), share=0.3):
        is_taken = self.rng.random((self.batches, *shape)) < share
        is_taken[:, 0, 0, 0] = True  # no batch is empty
        return np.argwhere(is_taken).astype(np.int32)

    def cloud(self, name="x", sites=None, stride=1):
        sites, rows = self.sites() if sites is None else sites, pm.parameter(f"{name}_rows")
        features = self.rng.normal(size=(len(sites), self.count())).astype(np.float32)
        coords, features = (
            self.input(f"{name}_coords", sites, rows),
            self.input(f"{name}_features", features, rows),
        )
        return sp.tensor(coords, features, self.input(f"{name}_active", np.int32([len(sites)])), stride)

    def convolved(self, x, convolution=sp.conv3d, size=(1, 1, 1), filters=None, **settings):
        filters = filters or self.count()
        self.ops.append(f"{convolution.__name__}:{x.channels}->{filters}")
        return convolution(x, self.weight(filters, *size, x.channels), self.weight(filters), **settings)

    def block(self, x, filters=None):
        """A pointwise convolution, perhaps with an activation and a norm."""
        x = self.convolved(x, sp.subm_conv3d if self.count(0, 1) else sp.conv3d, filters=filters)
        x = sp.activation(x, self.pick(ACTIVATIONS)) if self.count(0, 2) else x
        if self.count(0, 2):
            return x
        scale = self.weight(x.channels)
        match self.pick(["layer_norm", "rms_norm", "batch_norm"]):
            case "layer_norm":
                return sp.layer_norm(x, scale, self.weight(x.channels))
            case "rms_norm":
                return sp.rms_norm(x, scale)
        variance = self.rng.uniform(0.5, 2, x.channels).astype(np.float32)
        return sp.batch_norm(x, scale, self.weight(x.channels), self.weight(x.channels), variance)


def sparse_feature_chain(draw):
    x = draw.cloud()
    for _ in range(draw.count(2, 5)):
        x = draw.block(x)
    return x


def sparse_classifier(draw):
    x, classes = sparse_feature_chain(draw), draw.count(2, 4)
    pooled = sp.global_pool(x, "avg", draw.batches)
    return sp.linear(pooled, draw.weight(classes, x.channels), draw.weight(classes))


def sparse_branch(draw):
    x, filters = draw.cloud(), draw.count()
    a, b, join = draw.block(x, filters), draw.block(x, filters), draw.pick(["inner", "outer"])
    return draw.convolved(
        sp.cat(a, b, join) if draw.pick(["add", "cat"]) == "cat" else sp.binary(a, b, "add", join)
    )


def target_branch(draw):
    x = draw.block(draw.cloud(sites=(sites := draw.sites())))
    return draw.convolved(x, target=draw.cloud("target", sites[:: draw.count(2, 3)]))


def transpose_chain(draw):
    line = draw.cloud(sites=draw.sites((2 * draw.count(2, 4), 1, 1), share=1))
    return draw.convolved(
        draw.convolved(line, size=(2, 1, 1), **PAIRS), sp.conv_transpose3d, (2, 1, 1), **PAIRS
    )


def generative_transpose(draw):
    return sp.activation(
        draw.convolved(draw.cloud(**PAIRS), sp.generative_conv_transpose3d, (2, 1, 1), **PAIRS), "tanh"
    )


def point_voxel(draw):
    count, rows = draw.count(8, 40), pm.parameter("rows")
    points = draw.input("points", draw.rng.uniform(0, 3, (count, 3)).astype(np.float32), rows)
    features = draw.input("features", draw.rng.normal(size=(count, draw.count())).astype(np.float32), rows)
    batches = draw.input("batch_indices", np.sort(draw.rng.integers(0, draw.batches, count, np.int32)), rows)
    active = draw.input("active_rows", np.int32([count]))
    voxels = sp.voxelize(points, features, batches, active, reduction=draw.pick(["sum", "mean"]))
    return sp.devoxelize(points, voxels, batches, active)


# Each family's model, and its tolerance for each number of bits that its weights may have.
FAMILIES = {
    "sparse_classifier": (sparse_classifier, {None: 2e-3}),
    "sparse_feature_chain": (sparse_feature_chain, {None: 2e-3}),
    "sparse_branch": (sparse_branch, {None: 3e-3}),
    "target_branch": (target_branch, {None: 3e-3}),
    "transpose_chain": (transpose_chain, {None: 3e-3}),
    "generative_transpose": (generative_transpose, {None: 3e-3}),
    "point_voxel": (point_voxel, {None: 1e-4}),
    "quantized_classifier": (sparse_classifier, {8: 1e-2, 4: 5e-2}),
}


def build(make, seed, with_loss=False):
    with pm.Node(name="model") as graph:
        y = make(draw := Draws(seed))
        features = y.features if isinstance(y, sp.SparseTensor) else y
        if with_loss:
            r, c = pm.indices(*features.dims)
            pm.output("error").write(pm.sum([r, c], pm.square(features[r, c] - 0.5)) / features.dims[0])
        elif features is y:
            pm.output("output").write(y)
        else:
            sp.output("output", y)
    return graph, draw


def round_weights(graph, bits):
    """Give kernels and matrices the values that their packed forms decode to."""
    for weight in graph.nodes.values():
        if isinstance(weight, pm.state) and len(weight.dims) > 1:
            with pm.Node() as decoding:
                decoded = sp.pack(weight.init_value, bits).decoded(weight.dims[-1], len(weight.dims) == 2)
            weight.init_value = decoding(decoded)


def write_case(folder, number, family, seed, train_steps):
    make, tolerances = FAMILIES[family]
    (graph, draw), bits = build(make, seed), list(tolerances)[seed % len(tolerances)]
    train_steps *= bool(draw.weights)
    if train_steps:
        step = pm.create_training_graph(build(make, seed, with_loss=True)[0], None, "adam", lr=0.01)
        trainer = pm.Trainer(step, target="reference")
        for _ in range(train_steps):
            trainer.step(draw.feeds)
        graph = trainer.trained(graph)
    folder = pm.to_lattice(graph, folder / f"{number:04}_{family}_{seed:08x}", bits)
    if bits:
        round_weights(graph, bits)
    expected = pm.compile(graph, target="reference")(draw.feeds)
    for name, arrays in (("inputs", draw.feeds), ("expected", expected)):
        save_file(
            {key: np.ascontiguousarray(values) for key, values in arrays.items()},
            folder / f"{name}.safetensors",
        )
    case = {"name": folder.name, "family": family, "seed": seed}
    case["output_kind"] = "dense" if "output" in expected else "sparse"
    case["input_mode"] = "dense_kwargs" if "points" in draw.feeds else "sparse_kwargs"
    case |= dict.fromkeys(["rtol", "atol"], tolerances[bits])
    case |= {"ops": draw.ops, "train_steps": train_steps, "quantize_bits": bits}
    (folder / "case.json").write_text(json.dumps(case, indent=2) + "\n")
    return case


def undated(member):
    """So that one seed gives one archive."""
    mode = 0o755 if member.isdir() else 0o644
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", mode=mode, deep=False)


def write(folder, cases, seed, train_steps, families):
    folder = folder.resolve()
    archive = folder.with_name(f"{folder.name}.tar.gz")
    if taken := [path for path in (folder, archive) if path.exists()]:
        sys.exit(f"{taken[0]} is there already; remove it, or give another name")
    folder.parent.mkdir(parents=True, exist_ok=True)
    seeds = np.random.default_rng(seed).integers(0, 2**31, cases).tolist()
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # so that a set is whole, or absent
        draft, packed = Path(scratch, folder.name), Path(scratch, archive.name)
        draft.mkdir()
        entries = [
            write_case(draft, k, families[k % len(families)], seeds[k], train_steps) for k in range(cases)
        ]
        manifest = {"schema": "torch_lattice_fuzz_fixtures.v1", "seed": seed, "case_count": cases}
        manifest |= {"device": "cpu", "families": families, "cases": entries}
        (draft / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        with gzip.GzipFile(packed, "wb", mtime=0) as stream, tarfile.open(fileobj=stream, mode="w") as tar:
            tar.add(draft, folder.name, filter=undated)
        draft.rename(folder)
        packed.rename(archive)
    print(f"Wrote {cases} cases to {folder} and {archive}")


def by_site(results):
    """The real rows' coordinates, if there are any, and their values, in sorted order."""
    if "output" in results:
        return np.zeros(0), results["output"]
    coords, features = (
        results[f"output.{part}"][: results["output.active"].item()] for part in ("coords", "features")
    )
    order = np.lexsort(coords.T[::-1])
    return coords[order], features[order]


def replay_case(folder, case, target):
    """The absolute and relative error of each value, and what is wrong, if anything."""
    try:
        results = pm.compile(pm.from_lattice(folder), target=target)(load_file(folder / "inputs.safetensors"))
    except pm.PmlangError as error:
        return [], [], str(error)
    (sites, got), (wanted_sites, wanted) = (
        by_site(results),
        by_site(load_file(folder / "expected.safetensors")),
    )
    if got.shape != wanted.shape or not np.array_equal(sites, wanted_sites):
        return [], [], "the sites or the shape differ"
    errors, sizes = np.abs(np.float64(got) - wanted).ravel(), np.abs(np.float64(wanted)).ravel()
    is_close = (errors <= case["atol"] + case["rtol"] * sizes).all()
    return errors, errors / np.maximum(sizes, 1e-12), None if is_close else f"an error of {errors.max():.3g}"


def replay(path, target):
    with tempfile.TemporaryDirectory() as scratch:
        if path.is_file():
            with tarfile.open(path) as tar:
                tar.extractall(scratch, filter="data")
            path = next(Path(scratch).glob("*/manifest.json"), path / "manifest.json").parent
        if not (path / "manifest.json").is_file():
            sys.exit(f"{path} is not a set of fixtures: it has no manifest.json")
        cases = json.loads((path / "manifest.json").read_text())["cases"]
        outcomes = [replay_case(path / case["name"], case, target) for case in cases]
    print(f"{'error':10}", *(f"{name:>9}" for name in ("mean", "median", "p95", "p99", "max")))
    for column, name in enumerate(["absolute", "relative"]):
        if (errors := np.concatenate([[], *(outcome[column] for outcome in outcomes)])).size:
            figures = [errors.mean(), *np.percentile(errors, [50, 95, 99, 100])]
            print(f"{name:10}", *(f"{figure:9.2e}" for figure in figures))
    failures = [f"{case['name']}: {fault}" for case, (*_, fault) in zip(cases, outcomes) if fault]
    print(*failures, f"{len(cases) - len(failures)} of {len(cases)} cases pass", sep="\n")
    return bool(failures)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (writing := commands.add_parser("write")).set_defaults(command=write)
    writing.add_argument("folder", type=Path)
    writing.add_argument("--cases", type=int, default=16)
    writing.add_argument("--seed", type=int, default=0)
    writing.add_argument("--train-steps", type=int, default=0)
    writing.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="FAMILY")
    (replaying := commands.add_parser("replay")).set_defaults(command=replay)
    replaying.add_argument("path", type=Path, help="a set's folder, or its .tar.gz")
    replaying.add_argument("--target", default="cpu")
    options = vars(parser.parse_args(arguments))
    return options.pop("command")(**options)


if __name__ == "__main__":
    sys.exit(main())
