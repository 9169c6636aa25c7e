"""The longer proof: whole runs of the baseline and a candidate, and their loss curves."""
