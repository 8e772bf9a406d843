"""ResNet-50 from ONNX Runtime's int8 quantiser, beside ONNX Runtime: python -m benchmarks.quantized"""

import logging
import tempfile
from pathlib import Path

import onnxruntime
from onnxruntime import quantization

import pmlang as pm
from benchmarks import networks
from benchmarks.harness import Table, check, median_seconds, milliseconds
from pmlang.backends.cpu import CpuDevice

UNSIGNED = {"activation_type": quantization.QuantType.QUInt8}
SETTINGS = {
    "The defaults: QDQ, int8": {},
    "QDQ, uint8 activations, a scale for each channel": UNSIGNED | {"per_channel": True},
    "QOperator, uint8 activations": UNSIGNED | {"quant_format": quantization.QuantFormat.QOperator},
}
TOLERANCE = 0.05  # a tie that rounds the other way spreads through the later layers


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds):
        self.remaining = iter(feeds)

    def get_next(self):
        return next(self.remaining, None)


def race(path, feeds, device):
    exe, options = pm.compile(pm.from_onnx(path), target=device), onnxruntime.SessionOptions()
    ours = median_seconds(lambda: exe(feeds))  # before the other's threads start to spin
    options.intra_op_num_threads = device.threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    check(path.name, exe(feeds)["y"], session.run(None, feeds)[0], TOLERANCE)
    return ours, median_seconds(lambda: session.run(None, feeds))


def main():
    logging.disable(logging.WARNING)
    (module, x), device = networks.load("resnet50"), CpuDevice()
    table = Table(
        f"int8 ResNet-50 on {device.name}, ms", "Quantiser's settings", "pmlang", "ONNX Runtime", "Speed-up"
    )
    with tempfile.TemporaryDirectory() as folder:
        real, path = networks.export(module, x, Path(folder, "real.onnx")), Path(folder, "int8.onnx")
        for name, settings in SETTINGS.items():
            quantization.quantize_static(real, path, Samples({"x": x.numpy()}), **settings)
            ours, theirs = race(path, {"x": x.numpy()}, device)
            table.row(name, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}")


if __name__ == "__main__":
    main()
