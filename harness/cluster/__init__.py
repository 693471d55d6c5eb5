"""MPI, hosts, supervision and scheduling. It runs jobs, and knows nothing of models."""
