"""From a loop nest to LLVM IR, with explicit vectors."""
