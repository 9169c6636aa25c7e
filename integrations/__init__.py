"""The built-in framework integrations, one module for each framework."""
