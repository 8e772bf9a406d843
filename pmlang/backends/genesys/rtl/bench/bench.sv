// Runs the program in image.hex a block at a time, and compares all of memory with what is expected after each.
//
// blocks.txt has, for each block, the words that the host writes before it and then those that the block
// changes. Each list is a count, and then that many pairs of a word's index and its value, all in hexadecimal.
// +stall=N makes each AXI channel stall in N of 256 cycles.
module bench;
  `include "settings.svh"

  reg clk = 0, rst = 1, start = 0;
  reg [7:0] stall;
  wire done, paused, fault;
  wire [63:0] cycles;

  system #(.WIDTH(WIDTH), .WORDS(WORDS)) system (
      .entry_address(ENTRY_ADDRESS), .entry_words(16'(ENTRY_WORDS)), .pause(1'b1), .read_window(16'(READ_WINDOW)),
      .bandwidth(DRAM_BW), .latency(DRAM_LATENCY), .seed(1), .overflow(), .activity(), .words_read(), .words_written(),
      .*
  );

  always #1 clk = !clk;

  reg [WIDTH-1:0] expected[0:WORDS-1];
  reg [WIDTH-1:0] value;
  integer file, block, index, count;

  task apply_words(input is_host);
    if ($fscanf(file, "%h", count) != 1) $fatal(1, "FAIL: blocks.txt ends before block %0d", block);
    repeat (count) begin
      if ($fscanf(file, "%h %h", index, value) != 2) $fatal(1, "FAIL: blocks.txt ends within block %0d", block);
      expected[index] = value;
      if (is_host) system.memory.words[index] = value;
    end
  endtask

  initial begin
    if (!$value$plusargs("stall=%d", stall)) stall = 0;
    $readmemh("image.hex", expected);
    for (index = 0; index < WORDS; index = index + 1) system.memory.words[index] = expected[index];
    file = $fopen("blocks.txt", "r");
    repeat (RESET_CYCLES) @(negedge clk);
    rst = 0;
    for (block = 1; block <= BLOCKS; block = block + 1) begin
      apply_words(1);
      start = 1;
      @(negedge clk) start = 0;
      while (!done) begin
        @(negedge clk);
        if (fault) $fatal(1, "FAIL: block %0d faults", block);
        if (cycles > CYCLE_LIMIT * 256 / (256 - 64'(stall))) $fatal(1, "FAIL: block %0d hangs", block);
      end
      apply_words(0);
      for (index = 0; index < WORDS; index = index + 1)
        if (system.memory.words[index] !== expected[index])
          $fatal(1, "FAIL: after block %0d the word at byte %0d is %h, and should be %h", block, index * (WIDTH / 8),
                 system.memory.words[index], expected[index]);
      if (paused != (block < BLOCKS)) $fatal(1, "FAIL: the program doesn't end with block %0d", BLOCKS);
    end
    $display("PASS: %0d blocks in %0d cycles", BLOCKS, cycles);
    $finish;
  end
endmodule
