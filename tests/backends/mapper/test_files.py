"""Hardware and mapping files, as people write them."""

from pathlib import Path

import pytest
import yaml

from pmlang.backends import mapper
from pmlang.errors import ConfigError, LimitError
from tests.backends.mapper.designs import matrix_product, small_design

CLEAN = """\
name: tiny
operational_array:
  sizes: [4, 4]
memories:
  buffer:
    size: 1000000
    operands: [I1, I2, O]
    ports:
      - {name: rw, type: read_write, bandwidth_min: 8, bandwidth_max: 64,
         allocation: ["I1, tl", "I2, tl", "O, tl", "O, fl", "I1, fh", "I2, fh", "O, fh", "O, th"]}
  dram:
    size: 10000000000
    operands: [I1, I2, O]
    bandwidth: 32
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(contents):
        Path("a.yaml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return mapper.load_architecture("a.yaml")

    return load


@pytest.mark.parametrize(
    "contents",
    [
        CLEAN.replace("1000000\n", "1e6  # bits\n"),
        CLEAN.replace("1000000\n", "1_000_000\n    size: 1_000_000\n"),
        CLEAN.replace("    ports:\n", "    ports: [{fh: old}]\n    ports:\n"),
        CLEAN.replace("[I1, I2, O]\n    ports", "&all [I1, I2, O]\n    ports").replace(
            "s: [I1, I2, O]", "s: *all"
        ),
        CLEAN.replace("    bandwidth: 32", "    <<: {bandwidth: 32, size: 1}"),
        "---\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# µm²\n" + CLEAN).encode("latin-1"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_design(load, contents):
    assert load(contents).memories == load(CLEAN).memories


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "size: 1000000\n",
            "size: 2 MB\n",
            "line 6: size, in bits, must be a whole number from 1 up, not '2 MB'",
        ),
        ("size: 1000000\n", "sise: 8\n", "line 6: buffer has no key 'sise'; did you mean 'size'"),
        ("size: 1000000\n", "size: 8\n    size: 9\n", "line 7: size is given twice; it is also at line 6"),
        ("  dram:", "  buffer:", "line 11: buffer is given twice"),
        ("    bandwidth: 32", "\tbandwidth: 32", "line 14: .* spaces, not tabs"),
        (', "O, th"', "", "line 5: no port of buffer has the allocation 'O, th'"),
        ("read_write", "read", "line 10: a read port can't serve the direction 'fl'"),
        ("[4, 4]", "[4, 4]\n  is_imc: True", "line 4: is_imc describes compute in memory"),
        ("[4, 4]", "[4, 0]", "line 3: sizes must be a whole number from 1"),
        ("bandwidth: 32", "bandwidth: 32\n    served_dimensions: []\n    r_cost: .nan", "line 16: r_cost"),
        ("tiny", "!!python/object/apply:os.mkdir [made]", "line 1: only plain values are read"),
        ("bandwidth: 32", "bandwidth: 32\n    served_dimensions:", "line 15: served_dimensions is empty"),
        ("I2, O]\n    bandwidth", "I2]\n    bandwidth", "line 4: results end in buffer, but .* from dram"),
        ("tiny", "\0", "line 1: this isn't text"),
    ],
)
def test_a_fault_is_named_with_its_line(load, old, new, message):
    with pytest.raises(ConfigError, match=f"a.yaml, {message}"):
        load(CLEAN.replace(old, new))
    assert not Path("made").exists()


@pytest.mark.parametrize("contents", ["a: &a [*a]", "[" * 5000 + "]" * 5000, "#" * 2**21], ids=len)
def test_a_file_past_the_limits_is_refused(load, contents):
    with pytest.raises(LimitError):
        load(contents)


def test_a_file_whose_keys_were_sorted_is_refused(load):
    with pytest.raises(ConfigError, match="weights is on the chip, but comes after dram"):
        load(yaml.safe_dump(small_design()))


def test_an_edited_link_is_refused():
    design = mapper.load_architecture(small_design())
    assert [memory.name for memory in design.hierarchy(design.units[0], "I2")] == [
        "weights",
        "buffer",
        "dram",
    ]
    design.graph.edges["dram", "buffer"]["bandwidth"] = 1024
    with pytest.raises(ConfigError, match="was edited"):
        mapper.compile_graph(matrix_product(), design)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"spatial_mapping": {"D3": ["K, 4"]}}, "has no key 'D3'"),
        ({"spatial_mapping": {"D1": ["Q, 4"]}}, "no loop is named 'Q'"),
        ({"temporal_ordering": [["K"]]}, "a pair such as"),
        ({"memory_operand_links": {"W": "I1"}}, "in either order"),
    ],
)
def test_a_faulty_mapping_is_refused(entry, message):
    with pytest.raises(ConfigError, match=message):
        mapper.compile_graph(matrix_product(), small_design(), mapping=[{"name": "default", **entry}])


def test_an_entry_for_no_layer_is_warned_of_and_a_hint_for_no_axis_is_passed_over():
    entries = [{"name": "Pooling"}, {"name": "summ", "spatial_mapping_hint": {"D4": ["K"]}}]
    with pytest.warns(UserWarning, match="'summ' is for no layer; did you mean 'sum'") as caught:
        mapper.compile_graph(matrix_product(), small_design(), mapping=entries)
    assert len(caught) == 1


def test_the_last_memory_is_off_chip_only_if_it_holds_everything_and_is_not_an_sram():
    def on_chip(**memories):
        listed = {name: {"size": 8000, "bandwidth": 8, **own} for name, own in memories.items()}
        return mapper.load_architecture(small_design(memories=listed)).on_chip_bytes

    inner, everything = {"operands": ["I1", "O"]}, {"operands": ["I1", "I2", "O"]}
    assert on_chip(a=inner, b=everything) == 1000
    assert (
        on_chip(a=inner, b={"operands": ["I2"]})
        == on_chip(a=inner, b=everything | {"mem_type": "sram"})
        == 2000
    )
