"""On the path of every Python that the checks start."""

import gc
import os
import sys

# At the usual threshold, collecting takes a third of the time of importing torch.
gc.set_threshold(300_000)
if "PERFADVISOR_TEST_SOCKET" in os.environ and "perfadvisor.cli.calling" in sys.orig_argv:
    __import__("warm").install()
