"""GeneSys as hardware: its units in Amaranth, their Verilog, and runs of it under Verilator.

Amaranth is an extra, so `sizes` and `verilator` don't import it until Verilog is asked for.
"""
