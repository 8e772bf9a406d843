# Prices of operations and memories. Copy this file, change it, and give it with --energy-table.
name: 45 nm
sources:
  - "Operations' energy: Horowitz, ISSCC 2014, as quoted by Jouppi et al., ISCA 2021. Their area: as usually
    credited to Dally's NIPS 2015 tutorial. Both were taken from quotations, and the int8 rows are unconfirmed."
  - "SRAM: CACTI 7 at 45 nm, with low-standby cells, one port and one bank, at 300 K."
  - "DRAM: about 8 pJ a bit, as is usual for LPDDR4."
  - "Host: 70 pJ for an instruction of a simple processor (Horowitz, from memory), shared by eight lanes."
  - "Leakage: CACTI 7 for such cells, from 32 KiB to 1 MiB. Logic is taken to leak as little."
  - "GeneSys's other logic: fitted to Yosys's areas of pmlang's RTL in sky130, scaled by (45 / 130) squared."
  - "Registers: an estimate of our own, without a published source."

# bits, pJ, square micrometres. Other widths are interpolated.
add: [[8, 0.03, 36], [32, 0.1, 137]]
multiply: [[8, 0.2, 282], [32, 3.1, 3495]]

# KiB, bits in a word, pJ to read a word, pJ to write one, square millimetres
sram:
  - [1, 64, 1.67, 3.49, 0.0036]
  - [8, 64, 6.14, 7.88, 0.0263]
  - [32, 64, 17.04, 15.4, 0.0949]
  - [128, 64, 32.29, 26.07, 0.4296]
  - [1024, 64, 93.52, 76.18, 3.2628]
  - [8, 256, 11.48, 26.41, 0.0308]
  - [32, 256, 26.84, 51.79, 0.1034]
  - [128, 256, 73.76, 88.2, 0.4738]
  - [1024, 256, 251.86, 245.29, 3.6764]
  - [32, 1024, 115.97, 175.68, 0.184]
  - [128, 1024, 147.65, 390.67, 0.4381]
  - [1024, 1024, 753.78, 871.35, 4.0541]

dram_pj_per_bit: 8
host_pj_per_operation: 8.75
# A flip-flop is about as large and as costly as one bit of an adder.
register_pj_per_bit: 0.003
register_um2_per_bit: 4.5
leakage_mw_per_mm2: 0.005
# GeneSys's other logic: the sequencers and tables; what the lanes have besides their arithmetic, for each bit of a row
# of sums; and the DMA, for each bit of the bus.
genesys_control_mm2: 0.0987
genesys_lane_um2_per_bit: 285
genesys_bus_um2_per_bit: 69
