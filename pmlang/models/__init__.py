"""Built-in networks. Each takes "input" and gives "output", with seeded weights or a safetensors file's."""

from collections.abc import Callable

from pmlang.lang import Node
from pmlang.models.images import lenet, maskrcnn, mobilenet_v2, resnet18, resnet50
from pmlang.models.llama import llama
from pmlang.models.sequences import transformer, whisper_stem

BUILT_IN: dict[str, Callable[..., Node]] = {
    "lenet": lenet,
    "resnet18": resnet18,
    "resnet50": resnet50,
    "mobilenet_v2": mobilenet_v2,
    "maskrcnn": maskrcnn,
    "whisper_stem": whisper_stem,
    "transformer": transformer,
    "llama": llama,
}
