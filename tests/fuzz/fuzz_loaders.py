"""Coverage-guided fuzzing of both .srdfg loaders. It needs `pip install atheris`, and isn't part of CI.

    python tests/fuzz/fuzz_loaders.py CORPUS_FOLDER -max_total_time=600 -rss_limit_mb=1024 -timeout=5

Start the corpus with copies of tests/fixtures, and with files that PolyMath wrote. Any failure but a
FileFormatError is a fault. Each input gets a right checksum, or few would get past it.
"""

import sys
import tempfile
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pmlang"]):
    import pmlang as pm
    from pmlang import proto
    from pmlang.frontends.srdfg import pb_load


def load_one(data):
    path.write_bytes(data)
    if len(data) > 6 and proto.is_pmlang_file(path):
        path.write_bytes(data[:-4] + zlib.crc32(data[:-6]).to_bytes(4, "little"))
    try:
        graph = pb_load(path)
    except pm.FileFormatError:
        return
    repr(graph)
    graph.func_hash()


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "input.srdfg"
    atheris.Setup(sys.argv, load_one)
    atheris.Fuzz()
