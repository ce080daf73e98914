"""What carries out the commands of exchanges: between threads, between MPI processes, and with GPUs."""
