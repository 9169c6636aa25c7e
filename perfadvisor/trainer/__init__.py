"""Training to accuracy: epochs, validation and checkpoints around the workload's step."""
