"""Optimizations of DDP and FSDP2."""
