"""The reference model, data and step. Its config, sources and target import no torch."""
