"""The rule that leaves a group norm with small planes to PyTorch.

The kernels keep five numbers for each plane, and do some arithmetic for each. Stock does both only
for each group. So on small planes it takes less memory, and less time.
"""

SMALL_PLANE = 200  # elements; no plane of this size is left to PyTorch
REASON = "its planes are so small that PyTorch's group norm takes less memory or time"


def is_left_to_pytorch(
    plane: int, itemsize: int, on_cpu: bool, last: bool, fused: bool = False, spares: bool = False
) -> bool:
    """`plane` is H·W, and `last` means channels-last. If it `spares`, stock keeps a tensor more."""
    # From 200 bytes those numbers add at most a tenth, and float64's are twice the size. From 32
    # they take less than a second tensor. An H200 was faster than stock on all such planes.
    takes_more_memory = plane * min(itemsize, 4) < (32 if spares else 200)
    is_slower = on_cpu and plane < (16 if last else 64 if fused else SMALL_PLANE)
    return plane < SMALL_PLANE and (takes_more_memory or is_slower)
