import copy
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.ops.sparse.coordinates import Geometry, given_sites, window_table

sp = pm.sparse
TARGETS = ["reference", "cpu", "gpu"]
INT32 = np.iinfo(np.int32)


def ones(*size):
    return np.ones((1, *size, 1), np.float32)


def on_x_axis(*places):
    return [[0, x, 0, 0] for x in places]


def built(model, channels=1, **settings):
    with pm.Node(name="model") as graph:
        y = model(sp.input("x", channels, **settings))
        sp.output("y", y) if isinstance(y, sp.SparseTensor) else pm.output("y").write(y)
    return graph


def feeds(coords, features=None):
    coords = np.array(coords, np.int64).reshape(-1, 4)
    return {
        "x.coords": coords,
        "x.features": np.ones((len(coords), 1), np.float32) if features is None else features,
    }


def run(model, coords, features=None, target="reference", **settings):
    return pm.compile(built(model, **settings), target=target)(feeds(coords, features))


def test_two_strided_convolutions_of_one_tensor_agree():
    def model(x):
        sp.output("first", sp.conv3d(x, ones(2, 2, 2), stride=2))
        return sp.conv3d(x, ones(2, 2, 2), stride=2)

    got = run(model, on_x_axis(0, 1, 4))
    assert got["first.coords"].tolist() == got["y.coords"].tolist() == on_x_axis(0, 2)
    assert got["y.features"].tolist() == [[2], [1]]


def test_the_extent_is_never_guessed():
    got = run(lambda x: sp.conv3d(x, ones(2, 2, 2), stride=2), on_x_axis(0))
    assert (got["y.coords"].tolist(), got["y.features"].tolist()) == (on_x_axis(0), [[1]])


def test_a_declared_extent_clips_at_every_level():
    def model(x):
        return sp.conv3d(sp.conv3d(x, ones(2, 1, 1), stride=(2, 1, 1)), ones(3, 1, 1), padding=(1, 0, 0))

    assert run(model, on_x_axis(3, 4), spatial_range=(1, 5, 1, 1))["y.coords"].tolist() == on_x_axis(0, 1)
    assert run(model, on_x_axis(3, 4))["y.coords"].tolist() == on_x_axis(0, 1, 2, 3)


def test_sites_at_the_ends_of_int32_find_their_neighbours():
    low, high = INT32.min, INT32.max
    coords = [
        [5, high, high, high],
        [0, low, low, low],
        [5, high, high, high - 1],
        [0, low + 1, low, low],
        [5] * 4,
    ]
    got = run(lambda x: sp.subm_conv3d(x, ones(3, 3, 3)), coords)
    assert (got["y.coords"].tolist(), got["y.features"].ravel().tolist()) == (coords, [2, 2, 2, 2, 1])
    with pytest.raises(pm.LimitError, match="doesn't fit in 32 bits"):
        run(lambda x: sp.generative_conv_transpose3d(x, ones(2, 2, 2), stride=2), coords, stride=2)


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


clouds = st.lists(st.tuples(st.integers(0, 1), *[st.integers(-3, 3)] * 3), unique=True, max_size=40)


@settings(max_examples=20)
@given(clouds, clouds, triples(1, 3), triples(1, 3), triples(0, 2), triples(1, 3), st.booleans())
def test_tables_and_supports_match_a_search_by_dictionary(
    fine, coarse, size, stride, padding, dilation, same
):
    coarse = fine if same else coarse
    geometry = Geometry.of(size, stride, padding, dilation)
    a, b = (
        given_sites(np.array(each, int).reshape(-1, 4), None, len(each), None, "") for each in (fine, coarse)
    )
    b = a if same else b
    offsets = np.array(list(np.ndindex(size))) * dilation - padding

    def window(site):
        return [(site[0], *place) for place in (np.multiply(site[1:], stride) + offsets).tolist()]

    rows = {site: row for row, site in enumerate(fine)}
    assert window_table(a, b, geometry).tolist() == [
        [rows.get(each, -1) for each in window(site)] for site in coarse
    ]
    assert list(map(tuple, b.finer(geometry).columns.T)) == sorted(
        {each for site in coarse for each in window(site)}
    )
    within_reach = itertools.product(range(2), *[range(6)] * 3)
    linked = [site for site in within_reach if not rows.keys().isdisjoint(window(site))]
    assert list(map(tuple, a.coarser(geometry, None).columns.T)) == linked


def every_operator(x):
    down = sp.conv3d(sp.subm_conv3d(x, ones(3, 3, 3), normalized=True), ones(2, 2, 2), stride=2)
    up = sp.cat(sp.conv_transpose3d(down, ones(2, 2, 2), stride=2), sp.trilinear_upsample3d(sp.pool3d(x)))
    pm.output("means").write(sp.global_pool(up, "avg", 2))
    pm.output("sums").write(sp.global_pool(up, "sum"))
    return sp.binary(sp.generative_conv_transpose3d(down, ones(2, 2, 2), stride=2), x, "add")


@pytest.mark.parametrize("target", TARGETS)
def test_empty_clouds_and_empty_batches(target):
    compiled = pm.compile(built(every_operator), target=target)
    for coords, active, sums in [
        ([], 0, []),
        ([[1, 0, 0, 0]], 8, [[0, 0], [1, 1]]),
        ([[0, -5, 0, 0]], 1, []),
    ]:
        got = compiled(feeds(coords))
        assert (got["y.coords"].shape, got["y.features"].shape) == ((active, 4), (active, 1))
        assert got["y.active"].tolist() == [active]
        np.testing.assert_allclose(got["sums"], np.reshape(sums, (-1, 2)), atol=1e-6)
        np.testing.assert_allclose(got["means"], sums or np.zeros((2, 2)), atol=1e-6)


def test_spare_rows_affect_neither_values_nor_gradients():
    def model(x):
        y = sp.subm_conv3d(sp.subm_conv3d(x, pm.state("w", ones(1, 1, 1))), ones(3, 3, 3))
        return sp.global_pool(y, "sum", 1)

    compiled = pm.compile(
        pm.grad(built(model, spare_rows=True), "y", ["w", "x.features"]), target="reference"
    )
    given = feeds([*on_x_axis(0, 1, 1, 2), [-7, 0, 0, 0]], np.float32([[1], [2], [np.nan], [np.inf], [5]]))
    got = compiled(given | {"x.active": [2]})
    assert (got["y"].item(), got["w_grad"].item()) == (6, 6)
    assert got["x.features_grad"].ravel().tolist() == [2, 2, 0, 0, 0]
    with pytest.raises(pm.FeedError, match="active rows is 6, but there are 5"):
        compiled(given | {"x.active": [6]})


def test_points_round_down_to_voxels_and_to_nearest_from_them():
    with pm.Node(name="points") as graph:
        n = pm.parameter("n")
        points, features = pm.input("points", (n, 3)), pm.input("features", (n, 1))
        active = pm.input("active", (1,))
        voxels = sp.voxelize(points, features, None, active)
        for kind in ("nearest", "linear"):
            pm.output(kind).write(sp.devoxelize(points, voxels, None, active, interpolation=kind))
    compiled = pm.compile(graph, target="reference")
    given = {"points": np.float32([[0.75, 0, 0], [np.nan, 0, 0]]), "features": np.float32([[4], [np.nan]])}
    got = compiled(given | {"active": [1]})
    assert (got["nearest"].tolist(), got["linear"].tolist()) == ([[0], [0]], [[1], [0]])
    assert compiled(given | {"active": [0]})["linear"].tolist() == [[0], [0]]
    with pytest.raises(pm.FeedError, match=r"row 1 of 'points' is \(nan, 0.0, 0.0\)"):
        compiled(given | {"active": [2]})


def test_one_long_batch_among_short_ones(rng):
    batches = np.repeat(np.arange(40), [5000, *[3] * 39])
    coords = rng.permutation(np.column_stack([batches, np.arange(len(batches)), batches, batches]))
    features = rng.normal(size=(len(coords), 1))
    for mode, fold in [("max", np.max), ("avg", np.mean)]:
        got = run(lambda x, mode=mode: sp.global_pool(x, mode), coords, features)["y"]
        np.testing.assert_allclose(got[:, 0], [fold(features[coords[:, 0] == b]) for b in range(40)])


def test_packing_puts_the_first_code_in_the_lowest_bits():
    packed = sp.pack([[1, -0.5]], bits=4, scale_dtype="float32")
    assert packed.codes.tolist() == [[[0xAAAAAAF0, *[0xAAAAAAAA] * 3]]]
    assert (packed.offsets.item(), packed.scales.item()) == (1, np.float32(-0.1))
    assert not sp.pack(np.zeros((2, 3, 1, 1, 40)), bits=8).codes.any()


def test_dense_feature_operators():
    with pm.Node(name="dense") as graph:
        rows = sp.embedding_lookup(pm.input("ids", (2,)), np.float32([[0.5, 1.5], [2.5, -1]]))
        results = [sp.activation(rows, kind) for kind in ("round", "exp")]
    rounded, raised = graph(results, ids=np.array([1, 0]))
    assert rounded.tolist() == [[2, -1], [0, 2]]
    np.testing.assert_allclose(raised, np.exp([[2.5, -1], [0.5, 1.5]]), rtol=1e-6)


def test_a_graph_survives_storing_copying_and_pickling(tmp_path):
    graph, given = built(every_operator), feeds(on_x_axis(3, 0, 1))
    wanted = pm.compile(graph, target="reference")(given)
    for other in (
        pm.pb_load(pm.pb_store(graph, tmp_path)),
        copy.deepcopy(graph),
        pickle.loads(pickle.dumps(graph)),
    ):
        assert other.func_hash() == graph.func_hash()
        np.testing.assert_equal(pm.compile(other, target="reference")(given), wanted)


@pytest.mark.parametrize(
    ("model", "coords", "error", "message"),
    [
        (
            lambda x: x,
            on_x_axis(4, 2, 7, 2),
            pm.FeedError,
            r"duplicate coordinates: rows 1 and 3 are both \(0, 2, 0, 0\)",
        ),
        (lambda x: x, [[-1, 0, 0, 0]], pm.FeedError, "batch number -1, which is negative"),
        (lambda x: sp.global_pool(x, "max", 2), on_x_axis(0), pm.FeedError, "batch 1 has no rows"),
        (
            lambda x: sp.global_pool(x, "sum", 2),
            [[2, 0, 0, 0]],
            pm.FeedError,
            "batch number 2, but the batch size is 2",
        ),
        (lambda x: sp.global_pool(x, "sum"), [[2**30, 0, 0, 0]], pm.LimitError, "batches, and the limit"),
        (lambda x: sp.subm_conv3d(x, ones(2, 3, 3)), [], pm.ShapeError, "odd sizes"),
        (lambda x: sp.conv3d(x, np.ones((1, 1, 1, 1, 2))), [], pm.ShapeError, "channels .* are 1 and 2"),
        (lambda x: sp.conv3d(x, np.ones((27, 1, 1))), [], pm.ShapeError, r"\(out, x, y, z, in\)"),
        (lambda x: sp.conv3d(x, ones(1, 1, 1), stride=0), [], pm.GraphError, "the stride must be"),
        (lambda x: sp.conv3d(x.features, ones(1, 1, 1)), [], pm.GraphError, "expected a sparse tensor"),
        (lambda x: sp.conv_transpose3d(x, ones(2, 2, 2), stride=2), [], pm.GraphError, "earlier conv3d"),
        (lambda x: sp.trilinear_upsample3d(x), [], pm.ShapeError, "doesn't divide"),
        (lambda x: sp.cat(x, sp.pool3d(x)), [], pm.ShapeError, r"stride \(1, 1, 1\), not \(2, 2, 2\)"),
        (lambda x: sp.cat(x, x, "full"), [], pm.GraphError, "join must be one of"),
        (lambda x: sp.pool3d(x, kernel_size=99), [], pm.LimitError, "taps"),
        (lambda x: sp.linear(x, sp.pack(np.ones((1, 40)), 8)), [], pm.ShapeError, "2 groups of 32"),
        (
            lambda x: sp.conv3d(x, sp.pack(ones(3, 1, 1), 8), normalized=True),
            [],
            pm.UnsupportedError,
            "packed",
        ),
    ],
)
def test_mistakes_are_named_with_their_line(model, coords, error, message):
    with pytest.raises(error, match=message) as caught:
        run(model, coords)
    assert caught.value.at.file == __file__


def test_a_site_outside_the_declared_range_is_refused():
    with pytest.raises(pm.FeedError, match=r"row 0 of 'x.coords' is \(0, 4, 0, 0\), outside"):
        run(lambda x: x, on_x_axis(4), spatial_range=(1, 4, 4, 4))


def test_coordinates_are_never_rounded_or_wrapped():
    compiled = pm.compile(built(lambda x: x), target="reference")
    for value in (2**31, 0.5):
        with pytest.raises(pm.DTypeError, match=f"holds int32 values, and is given {value}"):
            compiled({"x.coords": [[0, value, 0, 0]], "x.features": [[1.0]]})


def test_float16_means_of_many_rows_stay_finite_and_in_float16():
    coords, features = on_x_axis(*range(512)), np.full((512, 1), 300, np.float16)
    for model in (
        sp.global_pool,
        lambda x: sp.pool3d(x, "avg", kernel_size=(512, 1, 1), stride=512).features,
    ):
        np.testing.assert_array_equal(run(model, coords, features)["y"], np.float16([[300]]), strict=True)
