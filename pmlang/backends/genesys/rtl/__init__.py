"""GeneSys as hardware: its units in Amaranth, their Verilog, and runs of it under Verilator.

Amaranth is an extra, so only `verilog` and the units that it imports may need it.
"""
