"""Named configs of the reference workload."""
