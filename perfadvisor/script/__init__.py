"""A user's script as a target: staging the probe, protecting files, and editing the source."""
