"""The architecture graph of a GeneSys design."""

from __future__ import annotations

from pmlang.backends.architecture import Architecture, Compute, Storage
from pmlang.backends.genesys.config import DEFAULT_CONFIG, Config, check_config
from pmlang.backends.settings import Settings, as_settings
from pmlang.errors import ConfigError
from pmlang.files import PathLike


class Genesys(Architecture):
    """A systolic array and a SIMD unit, each with its scratchpads, around one DRAM."""

    def __init__(self, config: Config) -> None:
        self.config = config
        lanes, depths = config.lanes, config.depths

        def scratchpads(*names: str) -> list[Storage]:
            return [Storage(name, depths[name], config.bits(name), config.banks(name)) for name in names]

        buffers = scratchpads("IBUF", "WBUF", "BBUF", "OBUF")
        array = Architecture("systolic_array", Compute("pe_array", (lanes, lanes)), *buffers)
        for buffer in buffers:
            array.connect(buffer.name, "pe_array", buffer.width * buffer.banks, both=buffer.name == "OBUF")
        super().__init__(
            "Genesys",
            Storage("DRAM", depths["DRAM"], config.dram_width, config.dram_banks, on_chip=False),
            Storage("INSTR_MEM", depths["INSTR_MEM"], 32),
            *scratchpads("VMEM1", "VMEM2", "IMM"),
            Compute("SIMD", (lanes,)),
            array,
        )
        for name in ("IBUF", "WBUF", "BBUF", "INSTR_MEM", "OBUF", "VMEM1", "VMEM2"):
            self.connect("DRAM", name, config.bus_bytes * 8, config.dram_latency)
        for name in ("OBUF", "VMEM1", "VMEM2"):
            self.connect(name, "DRAM", config.bus_bytes * 8)
        for name in ("VMEM1", "VMEM2", "IMM", "OBUF"):
            self.connect(name, "SIMD", config.accumulator_bits * lanes, both=name != "OBUF")

    def check_unedited(self) -> None:
        """The graph describes the config, which alone decides the figures, so an edit would be lost."""
        built = Genesys(self.config).graph
        for ours, theirs in ((self.graph.nodes, built.nodes), (self.graph.edges, built.edges)):
            for key in (*ours, *theirs):
                if key not in ours or key not in theirs or not theirs[key].items() <= ours[key].items():
                    what = f"part {key}" if isinstance(key, str) else "link from {} to {}".format(*key)
                    raise ConfigError(
                        f"the architecture's {what} was edited, which can't change the design: pass "
                        "define_genesys a config with other values, such as DRAM_BW or DRAM_LATENCY"
                    )


Design = Genesys | Settings | PathLike | None


def define_genesys(cfg: Design = None) -> Genesys:
    """The architecture for the values that a config, or a JSON file, has now."""
    if isinstance(cfg, Genesys):
        cfg.check_unedited()
        return cfg
    return Genesys(check_config(DEFAULT_CONFIG if cfg is None else as_settings(cfg, check_config)))


def generate_genesys(genesys_cfg: Settings) -> Genesys:
    """The architecture for a config in the schema of `parse_cfg`."""
    return define_genesys(genesys_cfg)
