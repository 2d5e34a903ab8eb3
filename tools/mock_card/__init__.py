"""The mock card, which tools/on_mock_card preloads. A test tool: see docs/testing.md.

A program under it can `import mock_card` and read the `value` of each counter below.
"""

import ctypes
import os

runtime = ctypes.CDLL("libcuda.so.1")
# Kernels that were launched, those of them in clusters, and times that the host waited for a card.
launches = ctypes.c_long.in_dll(runtime, "mock_launches")
clustered_launches = ctypes.c_long.in_dll(runtime, "mock_clustered_launches")
waits = ctypes.c_long.in_dll(runtime, "mock_waits")
HAS_VALUES = os.environ["BNKERNELS_MOCK_CARD"] == "values"
ctypes.c_bool.in_dll(runtime, "mock_has_values").value = HAS_VALUES
