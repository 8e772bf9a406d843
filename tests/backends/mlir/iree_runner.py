"""Compiles and runs MLIR text with IREE, which shares no code with pmlang."""

import re

import numpy as np
import pytest

import pmlang as pm

compiler, runtime = pytest.importorskip("iree.compiler"), pytest.importorskip("iree.runtime")

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
    "--mlir-disable-threading",
]
TYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    **{
        f"{short}{bits}": f"{kind}{bits}"
        for short, kind in [("f", "float"), ("i", "int"), ("ui", "uint")]
        for bits in (8, 16, 32, 64)
    },
}


def signature(text):
    """The name, shape and type of each argument of `main`, and of each result."""
    sides = text[: text.index("\n")].split(") -> (")
    found = [re.findall(r'tensor<((?:\d+x)*)(\w+)> \{pmlang.name = "([^"]*)"', side) for side in sides]
    return [
        {name: (tuple(map(int, re.findall(r"\d+", sizes))), TYPES[element]) for sizes, element, name in side}
        for side in found
    ]


def compiled(text, *flags):
    """`main`, as a function from arrays by name to arrays by name."""
    binary = compiler.compile_str(text, extra_args=[*FLAGS, *flags])
    main = runtime.load_vm_flatbuffer(binary, driver="local-sync").main
    arguments, results = signature(text)

    def call(feeds):
        values = main(
            *(np.array(feeds[name], dtype).reshape(shape) for name, (shape, dtype) in arguments.items())
        )
        values = values if len(results) > 1 else [values]
        return {
            name: np.array(value.to_host()).view(dtype).reshape(shape)
            for (name, (shape, dtype)), value in zip(results.items(), values)
        }

    return call


def through_iree(graph, feeds, *flags):
    return compiled(pm.to_mlir(graph, feeds), *flags)(feeds)
