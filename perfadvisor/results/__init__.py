"""The types that are stored: results, and the cards of plugins."""
