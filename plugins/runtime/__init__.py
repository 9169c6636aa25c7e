"""Optimizations of process-wide settings: threads, the allocator and debugging modes."""
