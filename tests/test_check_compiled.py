"""tools/check_compiled.py must be able to fail."""

import pytest

from assembly import Kernel
from check_compiled import Kind, faults_of

LISTING = """.L_tile:
BAR.SYNC 0x0
LDG.E R1, [R2]
.L_sum:
LDS.128 R4, [R1]
LDGSTS.E.128 [R1], [R2]
@P0 BRA `(.L_sum)
MUFU.RCP R1, R1
BAR.SYNC 0x0
.L_write:
LDS.128 R4, [R1]
LDGSTS.E.128 [R1], [R2]
STG.E.128 [R2], R4
@P0 BRA `(.L_write)
@P1 BRA `(.L_tile)
EXIT"""


def _faults(listing=LISTING, registers=64, spilled=0):
    kernel = Kernel("", registers, spilled, listing.splitlines())
    return " ".join(faults_of(kernel, Kind("planes", True, False), "sm_90"))


def test_work_outside_the_two_passes_is_allowed():
    assert _faults() == ""


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"spilled": 4}, "spills"),
        ({"registers": 65}, "65 registers"),
        ({"listing": LISTING.replace("STG.E.128", "STG.E.64")}, "narrow access"),
        ({"listing": LISTING.replace("LDGSTS", "LDG")}, "no asynchronous copy"),
        ({"listing": LISTING.replace("STG", "MUFU.RCP R1, R1\nSTG")}, "divides"),
        ({"listing": LISTING.replace("LDS.128", "LDS")}, "0 loops"),
    ],
)
def test_each_shortfall_is_found(change, fault):
    assert fault in _faults(**change)
