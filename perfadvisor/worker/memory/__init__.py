"""Follows a training's memory: its peak, the tensors that are alive then, and its growth."""
