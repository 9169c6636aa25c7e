"""The data that perfadvisor stores: its results, and plugins' metadata."""
