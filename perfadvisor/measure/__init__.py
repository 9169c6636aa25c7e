"""Lets workers take turns, and judges: policies, races, statistics and the numerics verdict."""
