"""Random models of every family, against dense PyTorch in values and gradients."""

import numpy as np
import pytest
import torch

import pmlang as pm
from tests import dense_sparse

JOINS = ["inner", "outer", "left", "right"]
ACTIVATIONS = ["relu", "sigmoid", "tanh", "silu", "leaky_relu", "softplus", "gelu"]


class Draws:
    """Draws a model's data and settings. With one seed, both libraries get the same."""

    def __init__(self, ops, seed):
        self.ops, self.rng = ops, np.random.default_rng(seed)
        self.feeds, self.variables = {}, {}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def triple(self, *options):
        return tuple(self.pick(options) for _ in range(3))

    def array(self, values, rows=None):
        """An input whose rows are counted by `rows`, or else a weight."""
        name = f"v{len(self.feeds)}_{len(self.variables)}"
        if rows is not None:
            self.feeds[name] = values
        if self.ops is dense_sparse:
            return values
        return pm.state(name, values) if rows is None else pm.input(name, (rows, *values.shape[1:]))

    def variable(self, *shape, rows=None):
        name = f"v{len(self.feeds)}_{len(self.variables)}"
        made = self.array((self.rng.normal(size=shape) * 0.5).astype(np.float32), rows)
        if self.ops is dense_sparse:
            made = torch.tensor(made, dtype=torch.float64, requires_grad=True)
        self.variables[name] = made
        return made

    def row_count(self):
        return "rows" if self.ops is dense_sparse else pm.parameter()

    def cloud(self, channels, stride=1, batches=(0, 2)):
        """Unsorted sites that include the corners of their box, and some negative ones."""
        low, side = self.pick([0, 0, -2]), 5
        sites = np.argwhere(self.rng.random((len(batches), side, side, side)) < 0.25)
        corners = [[b, *[edge] * 3] for b in range(len(batches)) for edge in (0, side - 1)]
        sites = self.rng.permutation(np.unique(np.vstack([sites, corners]), axis=0))
        coords = np.column_stack([np.take(batches, sites[:, 0]), sites[:, 1:] + low]).astype(np.int32)
        rows = self.row_count()
        features = self.variable(len(coords), channels, rows=rows)
        return self.ops.tensor(self.array(coords, rows), features, stride=stride)

    def kernel(self, channels, filters, size):
        return self.variable(filters, *size, channels), self.pick([None, self.variable(filters)])

    def spacing(self):
        return {
            "stride": self.triple(1, 2, 3),
            "padding": self.triple(0, 1, 2),
            "dilation": self.triple(1, 1, 2),
        }

    def normalized(self):
        return {"normalized": self.pick([False, False, True]), "eps": 1e-3}

    def block(self, x, channels, filters):
        kernel = self.kernel(channels, filters, self.triple(1, 3, 3))
        x = self.ops.subm_conv3d(x, *kernel, dilation=self.triple(1, 1, 2), **self.normalized())
        approximate = self.pick(["none", "precise", "tanh", "fast"])
        x = self.ops.activation(
            x, self.pick(ACTIVATIONS), approximate=approximate, alpha=0.2, beta=2.0, threshold=1.5
        )
        match self.pick(["layer", "rms", "batch", "softmax", None]):
            case "layer":
                return self.ops.layer_norm(x, self.variable(filters), self.variable(filters))
            case "rms":
                return self.ops.rms_norm(x, self.variable(filters))
            case "batch":
                scale, bias, mean, root = (self.variable(filters) for _ in range(4))
                return self.ops.batch_norm(x, scale, bias, mean, root * root + 0.5)
            case "softmax":
                return self.ops.softmax(x)
        return x


def feature_chain(draw, ops):
    x = draw.block(draw.cloud(3), 3, 4)
    x = ops.conv3d(x, *draw.kernel(4, 5, draw.triple(1, 2, 3)), **draw.spacing(), **draw.normalized())
    return draw.block(x, 5, 4)


def classifier(draw, ops):
    mode = draw.pick(["sum", "avg", "max"])
    x = draw.block(draw.cloud(2, batches=(0, 1, 2) if mode == "max" else (0, 2)), 2, 4)
    x = ops.subm_conv3d(x, *draw.kernel(4, 3, (3, 1, 1)))
    return ops.linear(ops.global_pool(x, mode, draw.pick([3, None])), draw.variable(2, 3), draw.variable(2))


def quantized_classifier(draw, ops):
    def packed(*shape):
        weight = draw.rng.normal(size=shape).astype(np.float32) / 4
        return ops.pack(weight, draw.pick([4, 8]), draw.pick([8, 32]), draw.pick(["float16", "float32"]))

    x = ops.conv3d(draw.cloud(11), packed(4, *draw.triple(1, 2, 3), 11), draw.variable(4), **draw.spacing())
    return ops.linear(ops.global_pool(ops.activation(x, "tanh"), "avg", 3), packed(2, 4), draw.variable(2))


def branch(draw, ops):
    a, b = draw.block(draw.cloud(2), 2, 3), draw.cloud(3)
    op = draw.pick(["add", "sub", "mul", "maximum", "minimum"])
    x = ops.cat(ops.binary(a, b, op, draw.pick(JOINS), 0.25, -1.5), b, draw.pick(JOINS))
    return draw.block(ops.cat(x, ops.reindex(a, x, 2.0)), 9, 4)


def target_branch(draw, ops):
    x, spacing = draw.block(draw.cloud(2), 2, 4), draw.spacing()
    target = draw.cloud(1, spacing["stride"])
    y = ops.conv3d(x, *draw.kernel(4, 3, draw.triple(1, 2, 3)), target=target, **spacing)
    kernel = draw.kernel(3, 2, draw.triple(1, 2, 3))
    return ops.conv_transpose3d(y, *kernel, target=draw.cloud(1), **spacing, **draw.normalized())


def transpose_chain(draw, ops):
    size, spacing = draw.triple(1, 2, 3), draw.spacing()
    x = draw.block(ops.conv3d(draw.cloud(2), *draw.kernel(2, 3, size), **spacing), 3, 4)
    return ops.conv_transpose3d(x, *draw.kernel(4, 2, size), **spacing, **draw.normalized())


def generative_transpose(draw, ops):
    kernel = draw.kernel(2, 3, draw.triple(1, 2, 3))
    x = ops.generative_conv_transpose3d(
        draw.cloud(2, 6), *kernel, stride=draw.triple(1, 2, 3), **draw.normalized()
    )
    return ops.activation(x, "tanh")


def point_voxel(draw, ops):
    rows, grid = (
        draw.row_count(),
        {"voxel_size": draw.triple(0.5, 1.0, 2.0), "origin": draw.triple(0.0, -0.25)},
    )
    points = draw.array(np.float32(draw.rng.integers(-16, 16, (90, 3)) / 8), rows)  # some lie on faces
    batches = draw.array(draw.rng.integers(0, 3, 90, np.int32), rows)
    x = ops.voxelize(
        points, draw.variable(90, 2, rows=rows), batches, **grid, reduction=draw.pick(["sum", "mean"])
    )
    return ops.devoxelize(
        points, draw.block(x, 2, 4), batches, **grid, interpolation=draw.pick(["nearest", "linear"])
    )


def pooling(draw, ops):
    x, spacing, size = draw.cloud(3), draw.spacing(), draw.triple(1, 2, 3)
    coarse = ops.pool3d(x, draw.pick(["sum", "avg", "max"]), kernel_size=size, **spacing)
    spread = ops.pool_transpose3d(coarse, draw.pick([x, None]), kernel_size=size, **spacing)
    return ops.cat(
        spread, ops.trilinear_upsample3d(coarse, draw.pick([x, None]), stride=spacing["stride"]), "outer"
    )


FAMILIES = [
    feature_chain,
    classifier,
    quantized_classifier,
    branch,
    target_branch,
    transpose_chain,
    generative_transpose,
    point_voxel,
    pooling,
]


def by_site(coords, features):
    order = np.lexsort(coords.T)
    return coords[order], features[order]


def check(family, seed, target):
    dense = Draws(dense_sparse, seed)
    wanted = family(dense, dense_sparse)
    is_sparse = isinstance(wanted, dense_sparse.Cloud)
    values = wanted.features if is_sparse else wanted
    loss = torch.sin(values + 1).sum()
    gradients = torch.autograd.grad(loss, list(dense.variables.values()), materialize_grads=True)

    with pm.Node(name="model") as graph:
        own = Draws(pm.sparse, seed)
        y = family(own, pm.sparse)
        if is_sparse:
            pm.sparse.output("y", y)
        features = y.features if is_sparse else y
        pm.output("values").write(features)
        r, c = pm.indices(*features.dims)
        pm.output("loss").write(pm.sum([r, c], pm.sin(features[r, c] + 1)))
    graph = pm.grad(graph, "loss", list(own.variables))
    if target == "call":
        names = [name for name, node in graph.nodes.items() if isinstance(node, pm.output)]
        got = dict(zip(names, graph(names, own.feeds)))
    else:
        compiled = pm.compile(graph, target=target)
        got = compiled(own.feeds)
        assert compiled.needs_exact_rows is None

    found, values = got["values"], values.detach().numpy()
    if is_sparse:
        assert got["y.active"].tolist() == [len(wanted.coords)]
        (coords, found), (sites, values) = (
            by_site(got["y.coords"], got["y.features"]),
            by_site(wanted.coords, values),
        )
        np.testing.assert_array_equal(coords, sites)
    assert (found.dtype, found.shape) == (np.float32, values.shape)
    np.testing.assert_allclose(found, values, rtol=2e-4, atol=2e-4)
    np.testing.assert_allclose(got["loss"], loss.item(), rtol=2e-4, atol=2e-3)
    for name, gradient in zip(dense.variables, gradients):
        assert got[f"{name}_grad"].shape == gradient.shape
        tolerance = 1e-3 * max(gradient.abs().max().item(), 0.1)
        np.testing.assert_allclose(got[f"{name}_grad"], gradient.detach(), atol=tolerance, err_msg=name)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("target", "seed"), [("call", 0), ("call", 1), ("reference", 2)])
def test_values_and_gradients_match_dense_pytorch(family, target, seed):
    check(family, seed, target)


@pytest.mark.parametrize(("family", "target"), [(point_voxel, "cpu"), (generative_transpose, "gpu")])
def test_compiled_values_and_gradients(family, target):
    check(family, 3, target)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("target", "count"), [("reference", 20), ("cpu", 3), ("gpu", 2)])
def test_many_more_models(family, target, count):
    for seed in range(10, 10 + count):
        check(family, seed, target)
