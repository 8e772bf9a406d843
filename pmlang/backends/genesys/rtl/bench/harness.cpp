// Clocks the accelerator and its DRAM for verilator.py, whose memory they read and write in place.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "Vsystem.h"
#include "Vsystem__Dpi.h"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

namespace {

struct Bench {
  VerilatedContext context;
  Vsystem* system;
  uint8_t *bytes, *written;
  uint64_t size, time = 0;
  std::vector<uint64_t> changes[3];  // for each bit of `activity`, the cycles at which it changed
#if VM_TRACE
  VerilatedVcdC waveform;
#endif

  void tick() {
    for (int clock : {0, 1}) {
      system->clk = clock;
      system->eval();
#if VM_TRACE
      waveform.dump(time++);
#endif
    }
  }
};

thread_local Bench* current;

}  // namespace

svBit read_word(unsigned address, svBitVecVal* data) {
  if (address >= current->size) return false;
  std::memset(data, 0, BUS_BYTES);
  std::memcpy(data, current->bytes + address, std::min<uint64_t>(BUS_BYTES, current->size - address));
  return true;
}

svBit write_word(unsigned address, const svBitVecVal* data, const svBitVecVal* strobes) {
  for (uint64_t lane = 0; lane < BUS_BYTES; lane++) {
    if (!(strobes[lane / 32] >> lane % 32 & 1)) continue;
    if (address + lane >= current->size) return false;
    current->bytes[address + lane] = data[lane / 4] >> 8 * (lane % 4);
    current->written[address + lane] = 1;
  }
  return true;
}

#pragma GCC visibility push(default)
extern "C" {

// `settings` are the inputs of system.sv that stay fixed, and then the cycles of reset.
Bench* create(uint8_t* bytes, uint8_t* written, uint64_t size, const uint32_t* settings, const char* waveform) {
  Bench* bench = current = new Bench;
  bench->bytes = bytes, bench->written = written, bench->size = size;
  bench->context.randReset(2);  // a real RAM holds anything at first
  bench->context.randSeed(1);
  bench->context.traceEverOn(VM_TRACE);
  Vsystem* system = bench->system = new Vsystem(&bench->context);
  system->entry_address = settings[0], system->entry_words = settings[1], system->read_window = settings[2];
  system->bandwidth = settings[3], system->latency = settings[4];
  system->stall = settings[5], system->seed = settings[6];
#if VM_TRACE
  system->trace(&bench->waveform, 99);
  bench->waveform.open(waveform);
#endif
  system->pause = 1, system->start = 0, system->rst = 1;
  for (uint32_t cycle = 0; cycle < settings[7]; cycle++) bench->tick();
  system->rst = 0;
  return bench;
}

// Starts the next block if none is running, and runs until it ends, faults or has had `cycles` more.
void run(Bench* bench, uint64_t cycles, uint64_t* status) {
  Vsystem* system = (current = bench)->system;
  Verilated::threadContextp(&bench->context);
  if (system->done) {
    for (auto& changes : bench->changes) changes.clear();
    system->start = 1;
    bench->tick();
    system->start = 0;
  }
  for (; cycles && !system->done && !system->fault; cycles--) {
    bench->tick();
    for (int bit = 0; bit < 3; bit++)
      if ((system->activity >> bit & 1) != bench->changes[bit].size() % 2)
        bench->changes[bit].push_back(system->cycles);
  }
  uint64_t values[] = {system->done, system->fault, system->overflow, system->cycles, system->words_read,
                       system->words_written};
  std::copy(std::begin(values), std::end(values), status);
}

uint64_t changes(Bench* bench, int bit, uint64_t* cycles) {
  if (cycles) std::copy(bench->changes[bit].begin(), bench->changes[bit].end(), cycles);
  return bench->changes[bit].size();
}

void destroy(Bench* bench) {
  Verilated::threadContextp(&bench->context);
#if VM_TRACE
  bench->waveform.close();
#endif
  delete bench->system;
  delete bench;
}
}
#pragma GCC visibility pop
