#!/bin/sh
# Builds the test bench with Verilator 5, and runs it. Its arguments, such as +stall=64, go to the bench.
set -e
cd "$(dirname "$0")"
verilator --binary --top-module bench -Wno-fatal -Wno-lint --unroll-count 1 -MAKEFLAGS OPT_FAST=-O1 \
    bench.sv system.sv dram.sv ../*.v >build.log
obj_dir/Vbench "$@"
