"""The reference workload's model, data and step. Its config, sources and target need no torch."""
