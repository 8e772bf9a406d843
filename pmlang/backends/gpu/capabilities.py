"""What a GPU offers, as far as schedules and code depend on it."""

from __future__ import annotations

from dataclasses import dataclass

from pmlang.errors import UnsupportedError
from pmlang.ir import Tensor
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, UINT64, DType, kind_of
from pmlang.ir.sizes import current, is_at_most, is_below


@dataclass(frozen=True)
class Capabilities:
    """The defaults are WebGPU's own limits, with no optional feature."""

    name: str = "a GPU with WebGPU's default limits"
    features: frozenset[str] = frozenset()
    max_buffers: int = 8
    max_binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    subgroup: int = 1  # every subgroup has at least this many threads; 1 without the feature
    # How often one thread's loops may go round, all told. A workgroup can't be sliced, and a round may take
    # a few microseconds.
    max_trips: int = 1 << 17
    writes_components: bool = False  # whether threads may write different components of one vector
    divides_exactly: bool = False  # WGSL lets a float32 quotient be 2.5 units in the last place off
    cores: int = 132  # of 128 float32 lanes each; an H100's

    @property
    def max_work(self) -> int:
        """For one submission: 10 ms at a core's peak rate, where Windows resets a GPU after 2 s."""
        return self.cores << 31

    def allows_trips(self, trips: int, is_default: bool = True) -> bool:
        """Of open counts, only a default schedule's is worth a guard."""
        if not is_default:
            return is_at_most(trips, self.max_trips)
        return current(trips) <= self.max_trips and is_below(trips, self.max_trips + 1)

    def require(self, purpose: str, *features: str) -> None:
        for feature in features:
            if feature not in self.features:
                raise UnsupportedError(
                    f"{purpose} needs the feature '{feature}', which {self.name} lacks; "
                    "use a 32-bit type, or the target 'cpu'"
                )

    def register(self, dtype: DType) -> str:
        """The type in which values are computed. Without 64-bit integers, a "pair" of words stands in."""
        if dtype.kind == "c" or dtype.itemsize > 8:
            raise UnsupportedError(f"a GPU can't compute in {dtype}; use the target 'reference'")
        if dtype == INT64 and "shader-int64" not in self.features:
            return "pair"
        if dtype in _FEATURES:
            self.require(str(dtype), *_FEATURES[dtype])
        return "bool" if dtype == BOOL else f"{kind_of(dtype)}{max(dtype.itemsize * 8, 32)}"

    def per_word(self, dtype: DType) -> int:
        """How many values share a u32 of a buffer, if WGSL has no type as narrow as theirs."""
        is_native = dtype.itemsize >= 4 or (dtype == FLOAT16 and "shader-f16" in self.features)
        return 1 if is_native else 4 // dtype.itemsize

    def element(self, dtype: DType) -> str:
        """The type of a buffer's elements."""
        register = self.register(dtype)
        return "u32" if self.per_word(dtype) > 1 else "f16" if dtype == FLOAT16 else held_as(register)

    def elements(self, tensor: Tensor) -> int:
        """How many of those a tensor's buffer has."""
        return padded(ceil_div(tensor.size, self.per_word(tensor.dtype)))


_FEATURES = {FLOAT64: ("shader-f64", "shader-int64"), UINT64: ("shader-int64",)}


def held_as(register: str) -> str:
    """The type in which memory holds a whole register."""
    return {"bool": "u32", "pair": "vec2u"}.get(register, register)


def padded(size: int) -> int:
    """How many elements a buffer has, so that it can be read four at a time."""
    return max(size + -size % 4, 4)


def stored_bytes(tensor: Tensor) -> int:
    width = tensor.dtype.itemsize
    return padded(tensor.size) * width if width >= 4 else 4 * padded(ceil_div(tensor.size, 4 // width))


def adds_in_halves(dtype: DType, op: str | None) -> bool:
    """Whether it is a 64-bit sum, which is made of two 32-bit ones and a carry."""
    return dtype.kind in "iu" and dtype.itemsize == 8 and op == "add"


def atomic_word(capabilities: Capabilities, dtype: DType, op: str, in_storage: bool) -> str:
    """The type of the atomics that hold elements which are combined by `op`."""
    if adds_in_halves(dtype, op):
        return "u32"
    if dtype.itemsize == 8:
        capabilities.require(
            f"combining colliding {dtype} values", "shader-int64", "shader-int64-atomic-all-ops"
        )
    if dtype == FLOAT32 and op == "add" and in_storage and "shader-float32-atomic" in capabilities.features:
        return "f32"
    return held_as(capabilities.register(dtype)).replace("f", "u")
