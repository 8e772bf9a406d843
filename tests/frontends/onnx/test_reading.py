"""Model files, and the external data beside them."""

import contextlib
import tracemalloc

import numpy as np
import onnx
import pytest

import pmlang as pm
from pmlang.frontends.onnx.reading import read_model, read_tensor
from tests.frontends.onnx.small_models import LINEAR, TARGETS, W, model_of, run


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(model_of(LINEAR, w=W), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


@pytest.mark.parametrize("target", TARGETS)
def test_external_data_is_found_beside_the_model_or_named(external, target):
    x = np.ones((1, 4), np.float32)
    np.testing.assert_array_equal(run(external, target, x=x), x @ W)
    assert pm.from_onnx(external, load_weights=False)["w"].init_value is None
    external.with_name("m.data").write_bytes(b"short")
    with pytest.raises(pm.FileFormatError, match=r"'m\.data' is too short"):
        pm.from_onnx(external)
    external.with_name("m.data").unlink()
    with pytest.warns(match=r"m\.data"):
        graph = pm.from_onnx(external, shapes={"batch": 1})
    assert graph["y"].shape == (1, 2)
    for call in (lambda: graph("y", x=x), lambda: pm.compile(graph, target=target)(x=x)):
        with pytest.raises(pm.FeedError, match=r"m\.data"):
            call()


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_may_not_leave_the_folder(external, way):
    outside = external.with_name("m.data").rename(external.parent.parent / "m.data")
    external.with_name("link").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = {
        "parent": "../m.data",
        "absolute": str(outside),
        "link": "link",
    }[way]
    external.write_bytes(model.SerializeToString())
    with pytest.raises(pm.FileFormatError, match="outside the model's folder"):
        pm.from_onnx(external)


def test_a_hub_cache_of_links_opens(external, tmp_path):
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).symlink_to(external.with_name(name))
    np.testing.assert_array_equal(pm.from_onnx(tmp_path / "m.onnx")["w"].init_value, W)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "isn't an ONNX model"),
        (b"<html>", "isn't an ONNX model"),
        (b"version https://git-lfs", "Git LFS"),
        (None, "can't read"),
    ],
)
def test_a_file_that_is_not_onnx(content, message, tmp_path):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(pm.FileFormatError, match=message):
        pm.from_onnx(tmp_path / "m.onnx")


def test_large_weights_are_read_once_and_never_copied(rng, tmp_path):
    weights = {
        "w": rng.standard_normal((600, 701), np.float32),
        "small": np.arange(3),
        "half": rng.standard_normal(4099).astype(np.float16),
    }
    saved = model_of("g (float[1, 600] x) => (float[1, 701] y) { y = MatMul(x, w) }", **weights)
    pairs = rng.integers(-8, 8, (4501, 2))  # packed here, since onnx 1.18 takes no array of int4
    packed = ((pairs & 15) @ [1, 16]).astype(np.uint8).tobytes()
    saved.graph.initializer.add(name="nibbles", data_type=onnx.TensorProto.INT4, dims=[9001], raw_data=packed)
    weights["nibbles"] = pairs.ravel()[:9001]
    onnx.save(saved, tmp_path / "m.onnx")
    tracemalloc.start()
    model = read_model(tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * weights["w"].nbytes and model.proto.ByteSize() < 1000
    for position, tensor in enumerate(model.proto.graph.initializer):
        found = read_tensor(tensor, None, model.contents.get(position))
        np.testing.assert_array_equal(found, weights[tensor.name].astype(found.dtype), strict=True)
    stored = pm.from_onnx(tmp_path / "m.onnx")["w"].init_value
    with pytest.raises(ValueError, match="WRITEABLE"):
        stored.flags.writeable = True


def test_a_large_file_that_is_cut_or_damaged_is_read_as_protobuf_reads_it(rng, tmp_path):
    whole, path = model_of(LINEAR, w=W, large=np.zeros(1100, np.float32)).SerializeToString(), tmp_path / "m"
    structure = np.flatnonzero(np.frombuffer(whole, np.uint8))
    versions = [whole[:end] for end in (*structure[::3], 2000)]
    versions += [whole[:at] + rng.bytes(1) + whole[at + 1 :] for at in structure]
    for content in versions:
        path.write_bytes(content)
        with contextlib.suppress(pm.FileFormatError):
            model, _, contents = read_model(path)
            for position, data in contents.items():
                model.graph.initializer[position].raw_data = data.tobytes()
            assert model == onnx.ModelProto.FromString(content)
