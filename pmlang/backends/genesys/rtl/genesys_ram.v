// Every scratchpad is made of these: one read port, and one write port with a mask.
// Data comes a cycle after `read`, and stays until the next read. The design never uses what it reads
// from a row in the cycle that writes it. Replace this module to use your own SRAM.
module genesys_ram #(
    parameter WIDTH = 32,
    parameter DEPTH = 16,
    parameter ADDRESS = 4,
    parameter MASKS = 1
) (
    input clk,
    input read,
    input [ADDRESS-1:0] read_address,
    output reg [WIDTH-1:0] read_data,
    input [MASKS-1:0] write_mask,
    input [ADDRESS-1:0] write_address,
    input [WIDTH-1:0] write_data
);
  localparam PART = WIDTH / MASKS;

  reg [WIDTH-1:0] rows[0:DEPTH-1];
  integer part;

  always @(posedge clk) begin
    if (read) read_data <= rows[read_address];
    if (|write_mask)
      for (part = 0; part < MASKS; part = part + 1)
        if (write_mask[part])
`ifdef VERILATOR
          // It can't delay an assignment in a loop that it hasn't unrolled.
          // verilator lint_off BLKSEQ
          rows[write_address][part*PART+:PART] = write_data[part*PART+:PART];
`else
          rows[write_address][part*PART+:PART] <= write_data[part*PART+:PART];
`endif
  end
endmodule
