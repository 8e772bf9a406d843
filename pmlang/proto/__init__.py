"""pmlang's own .srdfg files."""

from pmlang.proto.container import is_pmlang_file
from pmlang.proto.load import load
from pmlang.proto.store import pb_store, store

__all__ = ["is_pmlang_file", "load", "pb_store", "store"]
