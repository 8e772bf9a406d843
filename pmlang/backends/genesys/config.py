"""A GeneSys design: the keys of a config, the hardware's rules, and the architecture graph that it builds."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pmlang.backends.architecture import Architecture, Circuit, Compute, Storage
from pmlang.backends.settings import Settings, as_settings, read_settings, unknown_key, whole_number
from pmlang.errors import ConfigError
from pmlang.files import PathLike

_BUSES = ("IBUF_CHANNEL_BW", "OBUF_CHANNEL_BW", "INSTR_CHANNEL_BW", "SIMD_CHANNEL_BW")
_DEPTHS = ("IBUF_DEPTH", "WBUF_DEPTH", "OBUF_DEPTH", "BBUF_DEPTH")
_REQUIRED = ("ARRAY_N", "ARRAY_M", *_DEPTHS, "PARAM_BUF_CHANNEL_BW")
MAX_LANES = 1024

GENESYS_CFG: dict[str, Any] = {
    "ARRAY_N": 32,
    "ARRAY_M": 32,
    "DATA_WIDTH": 8,
    "WGT_WIDTH": 8,
    "BIAS_WIDTH": 32,
    "ACC_WIDTH": 32,
    "INSTR_WIDTH": 32,
    "SIMD_WIDTH": 32,
    "PARAM_BUF_CHANNEL_BW": 512,
    **dict.fromkeys(_BUSES, 512),
    "IBUF_DEPTH": 2048,
    "WBUF_DEPTH": 512,
    "OBUF_DEPTH": 2048,
    "BBUF_DEPTH": 2048,
    "VMEM_DEPTH": 2048,
    "VMEM_BANKS": 32,
    "INSTR_DEPTH": 1024,
    "INSTR_BANKS": 1,
    "IMM_DEPTH": 64,
    "DRAM_DEPTH": 10_000_000,
    "DRAM_WIDTH": 8,
    "DRAM_BANKS": 64,
}
GENESYS_DTYPES: dict[str, Any] = {
    "SIMD": "FXP32",
    "SYSTOLIC_ARRAY": {"inp_weight": "FXP8", "bias_out": "FXP32"},
}
# What a compilation uses when it is given no configuration. It names no key that follows from another.
DEFAULT_CONFIG: Mapping[str, int] = {
    "ARRAY_N": 32,
    "ARRAY_M": 32,
    "IBUF_DEPTH": 4096,
    "WBUF_DEPTH": 1024,
    "OBUF_DEPTH": 1024,
    "BBUF_DEPTH": 512,
    "PARAM_BUF_CHANNEL_BW": 512,
    "DRAM_DEPTH": 50_000_000,
}
_SYSTEM = {"DRAM_LATENCY": 100, "HOST_OPS_PER_CYCLE": 8, "HOST_LATENCY": 1000, "CLOCK_MHZ": 1000}
_IF_ABSENT = _SYSTEM | {
    key: GENESYS_CFG[key]
    for key in ("DATA_WIDTH", "INSTR_WIDTH", "INSTR_DEPTH", "INSTR_BANKS", "IMM_DEPTH", "DRAM_DEPTH")
}
KEYS = (*GENESYS_CFG, "DRAM_BW", *_SYSTEM)
_MAY_BE_ZERO = ("DRAM_LATENCY", "HOST_LATENCY")
RATES = ("HOST_OPS_PER_CYCLE", "CLOCK_MHZ")  # these needn't be whole
# These steer the Codelets compiler or its test data, and say nothing of the hardware.
_CODELETS_KEYS = """ADDR_ALIGNMENT ADDR_GEN_TEST ALL_QUANT_OFF ASIC_CONFIG BATCH_SIZE DATAGEN FUSE_LAYERS
    FUSION_CONSTRAINTS INSTR_MEM_ALIGN LD_ST_OVERHEAD LOOP_OVERHEAD MERGE_LDST_LOOPS OBUF_TO_VMEM_TEST
    SA_BASE_ADDR SA_TILE_CONSTR SHARED_DATAGEN SIMD_BASE_ADDR SIMD_ONLY_FUSIONS SINGLE_PROGRAM_COMPILATION
    SW_PIPELINE_TEST TPU_TEST TRAINING USE_QUANTIZATION"""
# In each group, every key is this multiple of the first.
TIED_KEYS = (
    {"ARRAY_M": 1, "ARRAY_N": 1, "SIMD_WIDTH": 1, "VMEM_BANKS": 1},
    {"DATA_WIDTH": 1, "WGT_WIDTH": 1, "BIAS_WIDTH": 4, "ACC_WIDTH": 4},
    dict.fromkeys(("PARAM_BUF_CHANNEL_BW", *_BUSES), 1),
)


@dataclass(frozen=True)
class Config:
    """What `Genesys.config` reads from an architecture's graph, in the form that the compiler uses."""

    array: Compute
    simd: Compute
    memories: Mapping[str, Storage]
    bus_bytes: int
    dram_bits: int  # a cycle, for all ports together
    dram_latency: int
    host_ops_per_cycle: float
    host_latency: int
    clock_mhz: float

    @cached_property
    def lanes(self) -> int:
        return self.array.dimensions[0]

    @cached_property
    def data_bits(self) -> int:
        return self.bits("IBUF")

    @cached_property
    def accumulator_bits(self) -> int:
        return self.bits("OBUF")

    @cached_property
    def depths(self) -> Mapping[str, int]:
        """In rows."""
        return {name: memory.depth for name, memory in self.memories.items()}

    @property
    def dram_rate(self) -> float:
        """The bus words that DRAM moves in a cycle."""
        return self.dram_bits / (8 * self.bus_bytes)

    @property
    def dram_bytes(self) -> int:
        """As much of DRAM as an address can reach."""
        return min(self.memories["DRAM"].size_bytes, 2**32)

    def capacity(self, buffer: str) -> int:
        """The rows that one tile may take."""
        return self.depths[buffer] // (1 + self.memories[buffer].is_double_buffered)

    def banks(self, buffer: str) -> int:
        """The elements in a row."""
        return self.memories[buffer].banks

    def bits(self, buffer: str) -> int:
        return self.memories[buffer].width


def check_config(settings: Settings) -> dict[str, Any]:
    """Fill in the defaults and apply the rules. Only the Codelets compiler's own keys are ignored."""
    given = _numbers(flat_settings(settings))
    _check_rules(given)
    return {
        "VMEM_DEPTH": max(given["OBUF_DEPTH"] // 2 - 1, 1),
        # Configs from before DRAM_WIDTH existed give banks, each as wide as an accumulator.
        "DRAM_WIDTH": 4 * given["DATA_WIDTH"] if "DRAM_BANKS" in given else 8,
        "DRAM_BANKS": given["PARAM_BUF_CHANNEL_BW"] // 8,
        "DRAM_BW": given["PARAM_BUF_CHANNEL_BW"],
    } | given


def _numbers(settings: Settings) -> dict[str, Any]:
    for key in settings:
        if key not in KEYS and key not in _CODELETS_KEYS.split():
            raise unknown_key(key, KEYS, "GeneSys")
    if missing := [key for key in _REQUIRED if key not in settings]:
        usual = json.dumps({key: DEFAULT_CONFIG[key] for key in missing})
        raise ConfigError(f"the config lacks {', '.join(missing)}; the default design has {usual}")
    if settings.get("ASIC_CONFIG"):
        raise ConfigError("ASIC_CONFIG asks for DRAM strides in bus words; only strides in bytes are emitted")
    return _IF_ABSENT | {key: _number(key, settings[key]) for key in KEYS if key in settings}


def _number(key: str, value: Any) -> float:
    if key not in RATES:
        return whole_number(key, value, least=0 if key in _MAY_BE_ZERO else 1)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ConfigError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def _check_rules(given: Mapping[str, int]) -> None:
    if (data := given["DATA_WIDTH"]) not in (4, 8):
        raise ConfigError(f"DATA_WIDTH is {data}, but the array takes data of 4 or 8 bits")
    if (bus := given["PARAM_BUF_CHANNEL_BW"]) % 8:
        raise ConfigError(f"PARAM_BUF_CHANNEL_BW is {bus}, but it counts bits and must be a multiple of 8")
    if given["ARRAY_M"] > MAX_LANES:
        raise ConfigError(f"ARRAY_M is {given['ARRAY_M']}, and the limit is {MAX_LANES}")
    if given["INSTR_WIDTH"] != 32:
        raise ConfigError(f"INSTR_WIDTH is {given['INSTR_WIDTH']}, but an instruction has 32 bits")
    if given["INSTR_BANKS"] != 1:
        raise ConfigError(f"INSTR_BANKS is {given['INSTR_BANKS']}, but the instruction memory has one bank")
    if data == 4 and given["ARRAY_M"] % 2:
        raise ConfigError(f"ARRAY_M is {given['ARRAY_M']}, but a row of 4-bit data must fill whole bytes")
    for group in TIED_KEYS:
        first = next(iter(group))
        for key, times in group.items():
            if key in given and given[key] != (wanted := times * given[first]):
                rule = first if times == 1 else f"{times} x {first}"
                raise ConfigError(f"{key} is {given[key]}, but it must equal {rule}, which is {wanted}")
    for key in ("IBUF_DEPTH", "WBUF_DEPTH"):
        if given[key] < 2:
            raise ConfigError(f"{key} is {given[key]}, but the buffer holds two tiles and needs 2 rows")


def load_config(path: PathLike) -> dict[str, Any]:
    """The settings in a JSON file, checked against the rules."""
    return read_settings(path, check_config)


def type_bits(name: Any) -> int:
    """The width of a number format such as FXP8."""
    widths = {"FXP4": 4, "FXP8": 8, "FXP16": 16, "FXP32": 32, "FP16": 16, "FP32": 32}
    if name not in widths:
        raise ConfigError(f"{name!r} is not a number format; use one of {', '.join(widths)}")
    return widths[name]


def update_genesys_cfg_from_dtypes(
    inp_cfg: MutableMapping[str, Any] | None = None, dtypes: Mapping[str, Any] | None = None
) -> MutableMapping[str, Any]:
    """Set the widths in a config, by default GENESYS_CFG, from number formats, by default GENESYS_DTYPES."""
    settings = GENESYS_CFG if inp_cfg is None else inp_cfg
    formats = (GENESYS_DTYPES if dtypes is None else dtypes)["SYSTOLIC_ARRAY"]
    settings["DATA_WIDTH"] = settings["WGT_WIDTH"] = type_bits(formats["inp_weight"])
    settings["BIAS_WIDTH"] = settings["ACC_WIDTH"] = type_bits(formats["bias_out"])
    return settings


def parse_cfg() -> dict[str, Any]:
    """A 32 x 32 design."""
    sizes = {"IBUF": 32, "WBUF": 64, "BBUF": 8, "OBUF": 128, "VMEM": 64, "IMM": 8, "inMEM": 16}

    def memory(size: int, bandwidth: int, ports: int) -> dict[str, Any]:
        timing = {"read_bw": bandwidth, "write_bw": bandwidth, "access_type": "RAM", "latency": 1}
        return timing | {"size": size, "input_ports": ports, "output_ports": ports}

    storage = {name: memory(size, 128, 2) for name, size in sizes.items()} | {"DRAM": memory(10**6, 512, 1)}
    compute = {"pe_array": {"dimensions": [32, 32]}, "SIMD": {"dimensions": [32]}}
    return {"compute": compute, "storage": storage, "communication": {}}


def flat_settings(settings: Settings) -> dict[str, Any]:
    """A config of either schema, under the keys of GENESYS_CFG."""
    if "compute" not in settings or "storage" not in settings:
        return dict(settings)
    others = {key: settings[key] for key in settings if key not in ("compute", "storage", "communication")}
    return _from_sizes(settings) | others


def _from_sizes(older: Settings) -> dict[str, Any]:
    try:
        inputs, lanes = (
            whole_number("a dimension", size) for size in older["compute"]["pe_array"]["dimensions"]
        )
        storage = older["storage"]
        size = {
            name: whole_number(f"the size of {name}", memory["size"]) * 1024
            for name, memory in storage.items()
        }
        return {
            "ARRAY_N": inputs,
            "ARRAY_M": lanes,
            "SIMD_WIDTH": older["compute"]["SIMD"]["dimensions"][0],
            "PARAM_BUF_CHANNEL_BW": storage["DRAM"]["read_bw"],
            "IBUF_DEPTH": size["IBUF"] // inputs,
            "WBUF_DEPTH": size["WBUF"] // (inputs * lanes),
            **{f"{name}_DEPTH": size[name] // (4 * lanes) for name in ("OBUF", "BBUF", "VMEM", "IMM")},
            "INSTR_DEPTH": size["inMEM"] // 4,
            "DRAM_DEPTH": size["DRAM"],
            "DRAM_WIDTH": 8,
            "DRAM_BANKS": 1,
            **({"DRAM_LATENCY": storage["DRAM"]["latency"]} if "latency" in storage["DRAM"] else {}),
        }
    except ConfigError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"the config's compute or storage section is incomplete: {error}") from None


# The keys that belong to no part or link, and so are attributes of the graph.
_OF_THE_WHOLE = ("DRAM_BW", "HOST_OPS_PER_CYCLE", "HOST_LATENCY", "CLOCK_MHZ")
_DEPTH_KEYS = {name: f"{name}_DEPTH" for name in ("IBUF", "WBUF", "BBUF", "OBUF", "IMM", "DRAM")} | {
    "VMEM1": "VMEM_DEPTH",
    "VMEM2": "VMEM_DEPTH",
    "INSTR_MEM": "INSTR_DEPTH",
}


class Genesys(Architecture):
    """A systolic array and a SIMD unit, each with its scratchpads, around one DRAM."""

    def __init__(self, settings: Settings) -> None:
        given = check_config(settings)
        lanes, data, wide = given["ARRAY_M"], given["DATA_WIDTH"], 4 * given["DATA_WIDTH"]

        def memory(name: str, width: int, banks: int, **facts: Any) -> Storage:
            return Storage(name, given[_DEPTH_KEYS[name]], width, banks, **facts)

        buffers = [
            memory("IBUF", data, lanes, is_double_buffered=True),
            memory("WBUF", data, lanes**2, is_double_buffered=True),
            memory("BBUF", wide, lanes, copies=2),
            memory("OBUF", wide, lanes, copies=2),
        ]
        # An element has a multiplier, a node of its column's adder tree, and a register for its input.
        element = Circuit("multiplier", data), Circuit("adder", 2 * data + 1), Circuit("register", data)
        circuits = *element, Circuit("adder", wide, 1 / lanes), Circuit("register", 2 * wide, 1 / lanes)
        elements = Compute("pe_array", (lanes, lanes), circuits=circuits, events={"multiply_add": circuits})
        array = Architecture("systolic_array", elements, *buffers)
        for buffer in buffers:
            array.connect(buffer.name, "pe_array", buffer.width * buffer.banks, both=buffer.name == "OBUF")
        lane = Circuit("multiplier", wide), Circuit("adder", wide)
        super().__init__(
            "Genesys",
            memory("DRAM", given["DRAM_WIDTH"], given["DRAM_BANKS"], on_chip=False),
            memory("INSTR_MEM", given["INSTR_WIDTH"], 1, copies=2),
            *(memory(name, wide, lanes) for name in ("VMEM1", "VMEM2", "IMM")),
            Compute("SIMD", (lanes,), circuits=lane, events={"multiply": lane, "add": lane[1:]}),
            array,
        )
        self.graph.graph.update({key: given[key] for key in _OF_THE_WHOLE})
        for name in ("IBUF", "WBUF", "BBUF", "INSTR_MEM", "OBUF", "VMEM1", "VMEM2"):
            self.connect("DRAM", name, given["PARAM_BUF_CHANNEL_BW"], given["DRAM_LATENCY"])
        for name in ("OBUF", "VMEM1", "VMEM2"):
            self.connect(name, "DRAM", given["PARAM_BUF_CHANNEL_BW"])
        for name in ("VMEM1", "VMEM2", "IMM", "OBUF"):
            self.connect(name, "SIMD", wide * lanes, both=name != "OBUF")

    @property
    def config(self) -> Config:
        """The facts that the graph has now. It may have been edited, into any design that a config gives."""
        memories = {name: self.get_subgraph_node(name) for name in _DEPTH_KEYS}
        array, simd = map(self.get_subgraph_node, ("pe_array", "SIMD"))
        bus = self.link("DRAM", "WBUF")
        whole: dict[str, Any] = {key: self.graph.graph.get(key) for key in _OF_THE_WHOLE}
        settings = whole | {key: memories[name].depth for name, key in _DEPTH_KEYS.items()}
        settings |= zip(("ARRAY_N", "ARRAY_M"), array.dimensions)
        settings |= {"PARAM_BUF_CHANNEL_BW": bus["bandwidth"], "DRAM_LATENCY": bus["latency"]}
        settings |= {"DRAM_WIDTH": memories["DRAM"].width, "DRAM_BANKS": memories["DRAM"].banks}
        self.check_edits(Genesys(settings | {"DATA_WIDTH": memories["IBUF"].width}).graph)
        return Config(
            array,
            simd,
            memories,
            bus_bytes=bus["bandwidth"] // 8,
            dram_latency=bus["latency"],
            dram_bits=whole.pop("DRAM_BW"),
            **{key.lower(): value for key, value in whole.items()},
        )


Design = Genesys | Settings | PathLike | None


def define_genesys(cfg: Design = None) -> Genesys:
    """The architecture for the values that a config, or a JSON file, has now."""
    if isinstance(cfg, Genesys):
        return cfg
    return Genesys(DEFAULT_CONFIG if cfg is None else as_settings(cfg, check_config))


def generate_genesys(genesys_cfg: Settings) -> Genesys:
    """The architecture for a config in the schema of `parse_cfg`."""
    return define_genesys(genesys_cfg)
