"""The coordinator: starts workers, lets them take turns, and judges. No torch."""
