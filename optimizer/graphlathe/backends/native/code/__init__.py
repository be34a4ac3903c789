"""A small typed builder of LLVM functions, and the way to machine code."""
