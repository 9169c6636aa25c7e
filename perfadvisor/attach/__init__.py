"""The host for unmodified scripts. `probe/` runs inside the script; the rest imports no torch."""
