"""Read by every Python that `make test` starts: workers, kernels and the tests themselves.

Three frameworks' modules are a million objects. Walking those for garbage, as they are imported
and again at exit, is a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(50_000, 20, 100)
atexit.register(gc.freeze)
