"""CPU kernels: vector dialect, then LLVM, then one shared object for each plan."""
