"""On the path of every Python that the checks start."""

import gc

# At the usual threshold, collecting takes a third of the time of importing torch.
gc.set_threshold(300_000)
