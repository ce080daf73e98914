"""What the compiler and the runtime agree on about a plan's probes of the machine."""

MULTIPLY, READ = "probe_multiply", "probe_read"
# In one round of each.
ROUND_FLOPS = 384
ROUND_BYTES = 256
