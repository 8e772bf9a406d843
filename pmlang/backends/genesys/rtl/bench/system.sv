// The accelerator and its DRAM.
module system #(
    parameter WIDTH = 512,
    parameter WORDS = 1
) (
    input clk,
    input rst,
    input start,
    input [31:0] entry_address,
    input [15:0] entry_words,
    input pause,
    input [15:0] read_window,
    output done,
    output paused,
    output fault,
    output overflow,
    output [2:0] activity,
    output [63:0] cycles,

    input [31:0] bandwidth,
    input [31:0] latency,
    input [7:0] stall,
    input [31:0] seed,
    output [63:0] words_read,
    output [63:0] words_written
);
  wire arvalid, arready, rvalid, rready, rlast, awvalid, awready, wvalid, wready, wlast, bvalid, bready;
  wire [31:0] araddr, awaddr;
  wire [7:0] arlen, awlen;
  wire [1:0] rresp, bresp;
  wire [WIDTH-1:0] rdata, wdata;
  wire [WIDTH/8-1:0] wstrb;

  dram #(.WIDTH(WIDTH), .WORDS(WORDS)) memory (.*);

  genesys_top accelerator (
      .m_axi_arvalid(arvalid), .m_axi_arready(arready), .m_axi_araddr(araddr), .m_axi_arlen(arlen),
      .m_axi_arsize(), .m_axi_arburst(),
      .m_axi_rvalid(rvalid), .m_axi_rready(rready), .m_axi_rdata(rdata), .m_axi_rresp(rresp), .m_axi_rlast(rlast),
      .m_axi_awvalid(awvalid), .m_axi_awready(awready), .m_axi_awaddr(awaddr), .m_axi_awlen(awlen),
      .m_axi_awsize(), .m_axi_awburst(),
      .m_axi_wvalid(wvalid), .m_axi_wready(wready), .m_axi_wdata(wdata), .m_axi_wstrb(wstrb), .m_axi_wlast(wlast),
      .m_axi_bvalid(bvalid), .m_axi_bready(bready), .m_axi_bresp(bresp),
      .*
  );
endmodule
