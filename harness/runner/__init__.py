"""Plans cells, and runs them in workers that MPI ranks supervise."""
