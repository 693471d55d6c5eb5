"""Package indexes, environments and compilers."""
