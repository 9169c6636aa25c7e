"""The reference trainer. Its config, sources and host modules import no torch."""
