"""From traces to one timeline, to figures, to findings. Nothing here imports torch."""
