"""The older schema of configs, which has a section for each part and gives sizes in KiB."""

from __future__ import annotations

from typing import Any

from pmlang.backends.settings import Settings, whole_number
from pmlang.errors import ConfigError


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
