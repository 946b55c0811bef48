"""Where and how work runs: devices, memory, processes and meters."""
