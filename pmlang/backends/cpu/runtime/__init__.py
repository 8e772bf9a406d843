"""Compiling and linking LLVM IR, and running a plan's steps on a pool of native threads."""
