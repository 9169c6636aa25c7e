"""The package that `perfadvisor new-plugin` writes."""
