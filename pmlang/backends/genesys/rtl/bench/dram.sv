// DRAM behind an AXI4 port. Reads and writes share `bandwidth` bits a cycle, and writes go first.
// A read's first word comes `latency` cycles after its address, and at least two. Writes are posted.
// Each channel also stalls at random, in `stall` of 256 cycles.
//
// The contents are in `words`, or with HOST_MEMORY in the program that runs the simulation.
module dram #(
    parameter WIDTH = 512,
    parameter WORDS = 1
) (
    input clk,
    input rst,
    input [31:0] bandwidth,
    input [31:0] latency,
    input [7:0] stall,
    input [31:0] seed,
    output reg [63:0] words_read,
    output reg [63:0] words_written,

    input arvalid,
    output reg arready,
    input [31:0] araddr,
    input [7:0] arlen,
    output reg rvalid,
    input rready,
    output reg [WIDTH-1:0] rdata,
    output reg [1:0] rresp,
    output reg rlast,
    input awvalid,
    output reg awready,
    input [31:0] awaddr,
    input [7:0] awlen,
    input wvalid,
    output reg wready,
    input [WIDTH-1:0] wdata,
    input [WIDTH/8-1:0] wstrb,
    input wlast,
    output reg bvalid,
    input bready,
    output reg [1:0] bresp
);
  localparam BYTES = WIDTH / 8;
  localparam QUEUE = 1 << 16;  // more bursts than the accelerator has in flight
  localparam BUFFER = 4;  // words that have left DRAM, and wait for the read channel
  localparam [1:0] OKAY = 0, SLVERR = 2;

`ifdef HOST_MEMORY
  import "DPI-C" function bit read_word(input int unsigned address, output bit [WIDTH-1:0] data);
  import "DPI-C" function bit write_word(
    input int unsigned address, input bit [WIDTH-1:0] data, input bit [127:0] strobes);
`else
  reg [WIDTH-1:0] words[0:WORDS-1];
`endif

  reg [31:0] read_address[0:QUEUE-1], write_address[0:QUEUE-1];
  reg [7:0] read_length[0:QUEUE-1], write_length[0:QUEUE-1];
  reg [63:0] read_due[0:QUEUE-1];
  reg [15:0] read_first, read_end, write_first, write_end, unanswered;
  reg [WIDTH+1:0] buffer[0:BUFFER-1];  // whether it is in range, whether it is last, and the data
  reg [1:0] buffer_first, buffer_end;
  reg [2:0] buffered;
  reg [63:0] now, random;
  reg [31:0] credit;
  reg [WIDTH-1:0] data;
  reg is_good, has_failed;
  integer lane;

  always @(posedge clk)
    if (rst) begin
      {arready, rvalid, awready, wready, bvalid, words_read, words_written} <= 0;
      {read_first, read_end, write_first, write_end, unanswered, has_failed} = 0;
      {buffer_first, buffer_end, buffered, now, credit} = 0;
      random = {seed, 32'h9e3779b9};
    end else begin
      now = now + 1;
      random = random ^ random << 13;
      random = random ^ random >> 7;
      random = random ^ random << 17;

      if (awvalid && awready) begin
        write_address[write_end] = awaddr;
        write_length[write_end] = awlen;
        write_end = write_end + 1;
      end
      if (wvalid && wready) begin
`ifdef HOST_MEMORY
        is_good = write_word(write_address[write_first], wdata, 128'(wstrb));
`else
        is_good = write_address[write_first] / BYTES < WORDS;
        for (lane = 0; lane < BYTES; lane = lane + 1)
          if (wstrb[lane] && is_good) words[write_address[write_first]/BYTES][8*lane+:8] = wdata[8*lane+:8];
`endif
        has_failed = has_failed || !is_good || wlast != (write_length[write_first] == 0);
        write_address[write_first] = write_address[write_first] + BYTES;
        write_length[write_first] = write_length[write_first] - 1;
        if (wlast) {write_first, unanswered} = {write_first + 16'd1, unanswered + 16'd1};
        credit = credit - WIDTH;
        words_written <= words_written + 1;
      end
      if (!bvalid || bready) begin
        bvalid <= unanswered != 0 && random[7:0] >= stall;
        bresp <= has_failed ? SLVERR : OKAY;
        if (unanswered != 0 && random[7:0] >= stall) unanswered = unanswered - 1;
      end

      if (read_first != read_end && now >= read_due[read_first] && credit >= WIDTH && buffered < BUFFER) begin
`ifdef HOST_MEMORY
        is_good = read_word(read_address[read_first], data);
`else
        is_good = read_address[read_first] / BYTES < WORDS;
        data = words[read_address[read_first]/BYTES];
`endif
        buffer[buffer_end] = {is_good, read_length[read_first] == 0, data};
        {buffer_end, buffered} = {buffer_end + 2'd1, buffered + 3'd1};
        read_address[read_first] = read_address[read_first] + BYTES;
        if (read_length[read_first] == 0) read_first = read_first + 1;
        else read_length[read_first] = read_length[read_first] - 1;
        credit = credit - WIDTH;
        words_read <= words_read + 1;
      end
      if (!rvalid || rready) begin
        rvalid <= 0;
        if (buffered != 0 && random[15:8] >= stall) begin
          {rvalid, rlast, rdata} <= {1'b1, buffer[buffer_first][WIDTH:0]};
          rresp <= buffer[buffer_first][WIDTH+1] ? OKAY : SLVERR;
          {buffer_first, buffered} = {buffer_first + 2'd1, buffered - 3'd1};
        end
      end
      if (arvalid && arready) begin
        read_address[read_end] = araddr;
        read_length[read_end] = arlen;
        read_due[read_end] = now + 64'(latency) - 1;
        read_end = read_end + 1;
      end

      // Bandwidth that goes unused can't be saved up beyond one word.
      credit = (credit < WIDTH ? credit : WIDTH - 1) + bandwidth;
      arready <= random[23:16] >= stall;
      awready <= random[31:24] >= stall;
      wready <= write_first != write_end && credit >= WIDTH && random[39:32] >= stall;
    end
endmodule
