"""Write an algorithm once, as its formula; then check it, store it, run it fast or schedule it."""

import importlib
from typing import TYPE_CHECKING, Any

from pmlang import progress
from pmlang.errors import *  # noqa: F403

if TYPE_CHECKING:
    from pmlang.lang import *  # noqa: F403

# Everything else is imported on first use, so that `import pmlang` stays quick.
_HOMES = {
    "compile": "pmlang.api.executable",
    "Trainer": "pmlang.api.training",
    "create_training_graph": "pmlang.passes.grad",
    "to_lattice": "pmlang.frontends.lattice",
    "to_mlir": "pmlang.backends.mlir",
    "to_pytorch": "pmlang.api.torch_function",
    "draw": "pmlang.api.pictures",
    "explore": "pmlang.api.explore",
    "report_page": "pmlang.api.pictures.report",
    "from_lattice": "pmlang.frontends.lattice",
    "from_onnx": "pmlang.frontends.onnx",
    "from_pytorch": "pmlang.frontends.pytorch",
    "generate_tabla": "pmlang.backends.tabla",
    "gpus": "pmlang.backends.gpu",
    "grad": "pmlang.passes.grad",
    "op_report": "pmlang.passes.op_report",
    "pb_load": "pmlang.frontends.srdfg",
    "pb_store": "pmlang.proto",
    "quantize": "pmlang.passes.quantize",
}
_COLLECTIONS = ("pmlang.lang", "pmlang.ops", "pmlang.passes")
_SUBMODULES = {
    name: f"pmlang.{name}" for name in ("backends", "lang", "models", "onnx_backend", "ops", "passes")
}
_SUBMODULES["sparse"] = "pmlang.ops.sparse"


def _notebook_picture(node: Any) -> dict[str, str]:
    from pmlang.api.pictures import notebook_picture

    return notebook_picture(node)


progress.PAINTERS.append(_notebook_picture)


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [
            exported
            for home in ("pmlang.errors", *_COLLECTIONS)
            for exported in importlib.import_module(home).__all__
        ]
    if name in _SUBMODULES:
        return importlib.import_module(_SUBMODULES[name])
    for home in [_HOMES[name]] if name in _HOMES else () if name.startswith("__") else _COLLECTIONS:
        module = importlib.import_module(home)
        if name in _HOMES or name in getattr(module, "__all__", ()):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"pmlang has no attribute '{name}'")


def __dir__() -> list[str]:
    collected = [name for home in _COLLECTIONS for name in importlib.import_module(home).__all__]
    return sorted({*globals(), *_HOMES, *_SUBMODULES, *collected})
