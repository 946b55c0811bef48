"""How a pass runs: device, micro-batches, recomputation and the memory budget."""
