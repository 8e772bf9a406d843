// Clocks the accelerator and its DRAM for verilator.py.
//
// The arguments are a descriptor of the memory, which both programs map; its size; the inputs of system.sv
// that stay fixed; the cycles of reset; and a waveform's path. Each line of input is a number of cycles. It
// starts the next block if none is running, runs until that ends, faults or has had those cycles, and answers
// with a line of status. The end of a block adds, for each bit of `activity`, the cycles at which it changed.
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "Vsystem.h"
#include "Vsystem__Dpi.h"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

static uint8_t* bytes;  // DRAM, and then a flag for each of its bytes that says whether it has been written
static uint64_t size;

svBit read_word(unsigned address, svBitVecVal* data) {
  if (address >= size) return false;
  std::memset(data, 0, BUS_BYTES);
  std::memcpy(data, bytes + address, std::min<uint64_t>(BUS_BYTES, size - address));
  return true;
}

svBit write_word(unsigned address, const svBitVecVal* data, const svBitVecVal* strobes) {
  for (uint64_t lane = 0; lane < BUS_BYTES; lane++) {
    if (!(strobes[lane / 32] >> lane % 32 & 1)) continue;
    if (address + lane >= size) return false;
    bytes[address + lane] = data[lane / 4] >> 8 * (lane % 4);
    bytes[size + address + lane] = 1;
  }
  return true;
}

int main(int, char** arguments) {
  std::signal(SIGINT, SIG_IGN);  // Python ends the run, by closing the input
  auto next = [&] { return std::stoull(*++arguments); };
  int descriptor = next();
  size = next();
  bytes = static_cast<uint8_t*>(mmap(nullptr, 2 * size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
  if (bytes == MAP_FAILED) return 1;

  VerilatedContext context;
  context.randReset(2);  // a real RAM holds anything at first
  context.randSeed(1);
  context.traceEverOn(VM_TRACE);
  Vsystem system(&context);
  system.entry_address = next(), system.entry_words = next(), system.read_window = next();
  system.bandwidth = next(), system.latency = next(), system.stall = next(), system.seed = next();
  uint64_t cycles = next();
#if VM_TRACE
  VerilatedVcdC waveform;
  system.trace(&waveform, 99);
  waveform.open(*++arguments);
#endif
  auto tick = [&] {
    for (int clock : {0, 1}) {
      system.clk = clock;
      system.eval();
#if VM_TRACE
      waveform.dump(context.time());
      context.timeInc(1);
#endif
    }
  };
  for (system.pause = 1, system.start = 0, system.rst = 1; cycles; cycles--) tick();
  system.rst = 0;

  std::vector<uint64_t> changes[3];
  while (std::cin >> cycles) {
    if (system.done) {
      system.start = 1;
      tick();
      system.start = 0;
    }
    for (; cycles && !system.done && !system.fault; cycles--) {
      tick();
      for (int bit = 0; bit < 3; bit++)
        if ((system.activity >> bit & 1u) != changes[bit].size() % 2) changes[bit].push_back(system.cycles);
    }
    std::cout << +system.done << ' ' << +system.fault << ' ' << +system.overflow << ' ' << system.cycles << ' '
              << system.words_read << ' ' << system.words_written << '\n';
    for (int bit = 0; bit < 3 && system.done; bit++) {
      for (uint64_t cycle : changes[bit]) std::cout << cycle << ' ';
      std::cout << '\n';
      changes[bit].clear();
    }
    std::cout.flush();
  }
#if VM_TRACE
  waveform.close();
#endif
}
