"""The architecture graph of a GeneSys design."""

from __future__ import annotations

from typing import Any

from pmlang.backends.architecture import Architecture, Circuit, Compute, Storage
from pmlang.backends.genesys.architecture.config import DEFAULT_CONFIG, Config, check_config
from pmlang.backends.settings import Settings, as_settings
from pmlang.files import PathLike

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
