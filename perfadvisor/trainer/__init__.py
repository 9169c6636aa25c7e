"""Trains the workload to accuracy, with epochs, validation and checkpoints around its step."""
