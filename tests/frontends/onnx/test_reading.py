"""Model files, and the external data beside them."""

import numpy as np
import onnx
import pytest

import pmlang as pm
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
