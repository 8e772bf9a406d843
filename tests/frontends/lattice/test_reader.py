import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pmlang as pm

DIGESTS = {0: "314833e3", 1: "eb5aaff9", 2: "1380f1e8"}
SPARSE = "!lattice.sparse_tensor<rank = 3, coord = batch_x_y_z, feature = row_channel, dtype = f32>"
WEIGHT = "!lattice.weight<conv3d, f32>"
ROWS = "tensor<?x2xf32>"
TEXT = f"""module attributes {{
  lattice.ir_version = 2,
  lattice.schema_digest = "{DIGESTS[2]}{"0" * 56}",
  lattice.input_names = ["sites", "values", "count"],
  lattice.input_roles = ["sparse_coords", "sparse_features", "sparse_active"],
  lattice.output_names = ["y", "shares"], lattice.output_roles = ["sparse_tensor", "tensor"],
  lattice.weight_file = "weights.safetensors"
}} {{
  func.func @forward(%c: tensor<?x4xi32>, %f: tensor<?x?xf32>, %n: tensor<1xi32>) -> ({SPARSE}, {ROWS}) {{
    %x = lattice.sparse.make %c, %f, %n {{stride = array<i64: 1, 1, 1>,  // an operation may span lines
      coord_order = #lattice.coord<batch_x_y_z>}} : (tensor<?x4xi32>, {ROWS}, tensor<1xi32>) -> {SPARSE}
    %w = lattice.weight @w {{storage_key = "net.w", layout = #lattice.weight_layout<conv3d_o_xyz_i>,
      packing = #lattice.packing<dense>}} : {WEIGHT}
    %y = lattice.subm_conv3d %x, %w {{kernel_size = array<i64: 3, 1, 1>, dilation = array<i64: 1, 1, 1>}}
      : ({SPARSE}, {WEIGHT}) -> {SPARSE}
    %0, %1, %2 = lattice.sparse.decompose %y : {SPARSE} -> (tensor<?x4xi32>, {ROWS}, tensor<1xi32>)
    %s = lattice.softmax %1 {{axis = -1}} : ({ROWS}) -> {ROWS}
    return %y, %s : {SPARSE}, {ROWS}
  }}
}}
"""
KERNEL = np.float32([[1, 10, 100], [0, 1, 0]]).reshape(2, 3, 1, 1, 1)
FEEDS = {"sites": [[0, 6, 0, 0], [0, 5, 0, 0], [0, 5, 0, 0]], "values": [[2], [1], [9]], "count": [2]}
WANTED = [[21, 2], [210, 1]]


@pytest.fixture
def artifact(tmp_path):
    def write(*edits, weights=None, encoding="utf-8"):
        text = TEXT
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "graph.mlir").write_bytes(text.encode(encoding))
        save_file({"net.w": KERNEL} if weights is None else weights, tmp_path / "weights.safetensors")
        return tmp_path

    return write


def version(number):
    edits = [("ir_version = 2", f"ir_version = {number}"), (DIGESTS[2], DIGESTS[number])]
    return edits + [("o_xyz_i", "o_zyx_i")] * (number == 0)


def run(folder):
    return pm.compile(pm.from_lattice(folder), target="reference")(FEEDS)


@pytest.mark.parametrize("number", DIGESTS)
def test_each_version_is_read(artifact, number):
    got = run(artifact(*version(number)))
    assert list(got) == ["y.coords", "y.features", "y.active", "shares"]
    assert (got["y.coords"].tolist(), got["y.active"].tolist()) == (FEEDS["sites"][:2], [2])
    assert got["y.features"].tolist() == WANTED
    np.testing.assert_allclose(got["shares"], [[1, 0], [1, 0]], atol=1e-6)


def test_a_file_saved_on_windows(artifact):
    assert run(artifact(("\n", "\r\n"), encoding="utf-8-sig"))["y.features"].tolist() == WANTED


def test_half_precision_comes_in_and_goes_out(artifact):
    got = run(artifact(("f32", "f16"), weights={"net.w": np.float16(KERNEL)}))
    np.testing.assert_array_equal(got["y.features"], np.float16(WANTED), strict=True)
    assert got["shares"].dtype == np.float16


def test_packed_weights_stay_packed_in_a_stored_graph(artifact, tmp_path):
    packed = pm.sparse.pack(KERNEL, 4, scale_dtype="float32")
    weights = {"net.w.weight": packed.codes, "net.w.scales": packed.scales, "net.w.biases": packed.offsets}
    folder = artifact(
        ("<dense>", "<int4, group_size = 32, scale_dtype = f32, mode = affine>"), weights=weights
    )
    graph = pm.pb_load(pm.pb_store(pm.from_lattice(folder), tmp_path))
    assert graph["net.w.weight"].init_value.dtype == np.uint32
    np.testing.assert_allclose(graph("y.features", FEEDS), WANTED, atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "error", "message", "line"),
    [
        ("ir_version = 2", "ir_version = 3", pm.UnsupportedError, "IR version is 3", 2),
        (DIGESTS[2], DIGESTS[1], pm.UnsupportedError, "schema digest", 3),
        ('"values", ', "", pm.FileFormatError, "must list 3 strings", 4),
        ('"values"', '"sites"', pm.FileFormatError, "repeats a name", 4),
        ('"sparse_active"', '"tensor"', pm.FileFormatError, "has the role 'sparse_coords'", 5),
        ('"weights.safetensors"', '"../w.safetensors"', pm.FileFormatError, "the weight file must be", 7),
        ("?x?xf32", "?x?xf8", pm.UnsupportedError, "element type f8", 9),
        ("?x?xf32", "?x-1xf32", pm.FileFormatError, "not a tensor type", 9),
        ("coord<batch_x_y_z>", "coord<batch_z_y_x>", pm.GraphError, "coordinate order", 10),
        ('"net.w"', '"net.v"', pm.FileFormatError, "no weight named 'net.v'; did you mean 'net.w'", 12),
        ("<dense>", "<int8>", pm.FileFormatError, "no weight named 'net.w.weight'", 12),
        ("o_xyz_i", "o_zyx_i", pm.FileFormatError, "layout conv3d_o_zyx_i", 12),
        ("conv3d_o_xyz_i", "linear_o_i", pm.FileFormatError, "layout linear_o_i has 2 axes", 12),
        ("3, 1, 1", "1, 1, 3", pm.FileFormatError, r"layout .* is \(out, 1, 1, 3, in\)", 14),
        ("subm_conv3d", "subm_conv4d", pm.UnsupportedError, "no operation named 'lattice.subm_conv4d'", 14),
        ("%x, %w", "%x %w", pm.FileFormatError, "syntax error: unexpected '%w' in column 33", 14),
        ("%x, %w", "%x, %v", pm.FileFormatError, "%v is used before it is defined", 14),
        ("%x, %w", "%w, %x", pm.FileFormatError, "needs a sparse tensor in the place of %w", 14),
        ("%x, %w", "%x, %w, %w", pm.FileFormatError, "bias_c or channel_c is needed", 14),
        ("%x, %w", "%x", pm.FileFormatError, "takes 2 or 3 operands, not 1", 14),
        (", dilation = array<i64: 1, 1, 1>", "", pm.FileFormatError, "lacks the attribute 'dilation'", 14),
        ("%0, %1, %2", "%1", pm.FileFormatError, "has 3 results, not 1", 16),
        ("%0, %1", "%y, %1", pm.FileFormatError, "%y is defined twice", 16),
        ("axis = -1", "axis = 0", pm.UnsupportedError, "last axis only", 17),
        ("axis = -1", 'axis = "last"', pm.FileFormatError, "must be a whole number", 17),
        ("axis = -1", "axis = -1, scale = 2.0", pm.FileFormatError, "no attribute named 'scale'", 17),
        ("axis = -1", "axis = -1;", pm.FileFormatError, "unexpected ';'", 17),
        ("return %y, %s", "return %s, %y", pm.FileFormatError, "needs a sparse tensor", 18),
        ("  }\n}\n", "", pm.FileFormatError, "ends too early", 18),
    ],
)
def test_faults_are_named_with_their_line(artifact, old, new, error, message, line):
    folder = artifact((old, new))
    with pytest.raises(error, match=message) as caught:
        pm.from_lattice(folder)
    assert caught.value.at == (str(folder / "graph.mlir"), line)


def test_faults_in_the_data_point_at_the_operation(artifact):
    compiled = pm.compile(pm.from_lattice(artifact()), target="reference")
    with pytest.raises(pm.FeedError, match=r"'sites' has duplicate coordinates: rows 1 and 2(.|\n)*line 10"):
        compiled(FEEDS | {"count": [3]})
    with pytest.raises(pm.ShapeError, match=r"'net\.w' takes must be equal, but are 2 and 1(.|\n)*line 14"):
        compiled(FEEDS | {"values": np.ones((3, 2))})


def test_version_0_kernels_of_uncertain_tap_order_are_refused(artifact):
    folder = artifact(*version(0), ("3, 1, 1", "3, 3, 1"), weights={"net.w": np.ones((2, 3, 3, 1, 1), "f4")})
    with pytest.raises(pm.UnsupportedError, match="in which order the taps"):
        pm.from_lattice(folder)


def test_missing_and_damaged_files(artifact):
    folder = artifact()
    (folder / "weights.safetensors").write_bytes(b"not weights")
    with pytest.raises(pm.FileFormatError, match="can't be read as safetensors"):
        pm.from_lattice(folder)
    (folder / "graph.mlir").write_bytes(b"ML\xefR")
    with pytest.raises(pm.FileFormatError, match="not UTF-8"):
        pm.from_lattice(folder)
    with pytest.raises(pm.FileFormatError, match=r"holds graph\.mlir"):
        pm.from_lattice(folder / "other")


def by_site(results):
    if "output" in results:
        return results
    order = np.lexsort(results["output.coords"].T)
    return results | {name: results[name][order] for name in ("output.coords", "output.features")}


def check_cases(shared_data, tmp_path, target, chosen):
    manifests = sorted((shared_data / "lattice").glob("*/manifest.json"))
    cases = [
        (each.parent / case["name"], case)
        for each in manifests
        for case in json.loads(each.read_text())["cases"]
    ]
    assert len(cases) == 110
    for folder, case in cases[chosen]:
        graph = pm.pb_load(pm.pb_store(pm.from_lattice(folder), tmp_path))
        compiled = pm.compile(graph, target=target)
        got = by_site(compiled(load_file(folder / "inputs.safetensors")))
        wanted = by_site(load_file(folder / "expected.safetensors"))
        assert compiled.needs_exact_rows is None
        assert got.keys() == wanted.keys()
        tolerance = min(case["atol"], 1e-3 if case["family"] == "quantized" else 3e-5)
        for name, values in wanted.items():
            np.testing.assert_allclose(
                got[name], values, tolerance, tolerance, err_msg=str(folder), strict=True
            )


@pytest.mark.parametrize(
    ("target", "chosen"), [("reference", np.s_[::3]), ("cpu", np.s_[1::22]), ("gpu", np.s_[12::22])]
)
def test_exported_artifacts(shared_data, tmp_path, target, chosen):
    check_cases(shared_data, tmp_path, target, chosen)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["reference", "cpu", "gpu"])
def test_every_exported_artifact(shared_data, tmp_path, target):
    check_cases(shared_data, tmp_path, target, np.s_[:])
