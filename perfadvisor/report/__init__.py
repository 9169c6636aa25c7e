"""The result types and their renderers."""
