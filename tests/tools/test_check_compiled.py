"""tools/check_compiled.py must be able to fail."""

import re

import pytest

from assembly import cuda_kernels, hip_kernels
from check_compiled import Kind, faults_of

# "holds 2" and "waits 2" stand for the scoreboard bits of an instruction's encoding.
LISTING = """LDGSTS.E.128 [R1], [R2]
.L_tile:
LDG.E R1, [R2] holds 2
LDG.E R3, [R2] holds 3
FADD R1, R1, R1 waits 2
FADD R3, R3, R3 waits 3
BAR.SYNC 0x0
LDS R6, [R1]
.L_sum:
LDS.128 R4, [R1]
LDGSTS.E.128 [R1], [R2]
@P0 BRA `(.L_sum)
NOP
@P2 BRA `(.L_sum)
MUFU.RCP R1, R1
BAR.SYNC 0x0
.L_write:
LDS.128 R4, [R1]
LDGSTS.E.128 [R1], [R2]
STG.E.128 [R2], R4
@P0 BRA `(.L_write)
@P1 BRA `(.L_tile)
EXIT"""
AMD_LISTING = """
k:
global_load_dword v1, v[2:3], off
s_waitcnt vmcnt(0)
s_barrier
.L_sum:
ds_read_b128 v[4:7], v1
s_cbranch_scc1 .L_sum
s_barrier
.L_write:
ds_read_b128 v[4:7], v1
global_store_dwordx4 v[2:3], v[4:7], off
s_cbranch_scc1 .L_write
s_endpgm
.Lfunc_end
amdhsa.kernels:
  - .agpr_count: 0
    .name: k
    .private_segment_fixed_size: 0
    .sgpr_spill_count: 0
    .vgpr_spill_count: 0
    .vgpr_count: 64
"""
KIND = Kind("planes", True, "plain")


def _as_nvdisasm_prints(line):
    if line.endswith(":"):
        return line
    text, holds, waits = re.fullmatch(r"(.*?)(?: holds (\d))?(?: waits (\d))?", line).groups()
    word = int(holds or 7) << 46 | (1 << 52 + int(waits) if waits else 0)
    return f"    /*0000*/  {text} ;  /* 0x0 */\n      /* {word:#x} */"


def _faults(listing=LISTING, registers=64, spilled=0, kind=KIND):
    for label, count in ((".L_sum:\n", 137 - 3), (".L_write:\n", 156 - 4)):  # as KIND was measured
        listing = listing.replace(label, label + "NOP\n" * count)
    body = "\n".join(map(_as_nvdisasm_prints, listing.splitlines()))
    report = f"properties for k\n 0 bytes stack frame, {spilled} bytes spill\nUsed {registers} reg"
    (kernel,) = cuda_kernels(f".text.k:\n{body}", report)
    return " ".join(faults_of(kernel, kind, "sm_90", "float32"))


def _changed(old, new):
    return {"listing": LISTING.replace(old, new)}


def test_work_outside_the_two_passes_is_allowed():
    assert _faults() == _faults(**_changed("NOP\n", "NOP\n" * 999)) == ""


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"spilled": 4}, "spills"),
        ({"registers": 65}, "65 registers"),
        (_changed("STG.E.128", "STG.E.64"), "narrow access"),
        (_changed("LDGSTS", "LDG"), "no asynchronous copy"),
        (_changed("STG", "MUFU.RCP R1, R1\nSTG"), "divides"),
        (_changed("LDS.128", "LDS"), "0 loops"),
        (_changed(".L_sum:\n", ".L_sum:\n" + "NOP\n" * 3), "1.02 times the measured"),
        (_changed(".L_write:\n", ".L_write:\n" + "NOP\n" * 5), "1.03 times the measured"),
        (_changed("holds 3", "holds 3 waits 2"), "2 times in a row"),
        (_changed(".L_sum:\n", "LDG.E.U8 R5, [R2] holds 4\n.L_sum:\n"), "2 times in a row"),
    ],
)
def test_each_shortfall_is_found(change, fault):
    assert fault in _faults(**change)


def test_bits_are_read_by_words_and_only_where_there_are_any():
    word = _changed("@P0 BRA `(.L_sum)", "LDGSTS.E [R1], [R2]\n@P0 BRA `(.L_sum)")
    wider = _changed("@P0 BRA `(.L_sum)", "LDGSTS.E.64 [R1], [R2]\n@P0 BRA `(.L_sum)")
    fused = KIND._replace(epilogue="relu")
    assert "narrow access" not in _faults(**word, kind=fused)
    assert "narrow access" in _faults(**word) and "narrow access" in _faults(**wider, kind=fused)


@pytest.mark.parametrize(
    ("added", "fault"),
    [
        ("s_nop 0", None),
        ("s_sleep 1", "has a grid barrier"),
        ("ds_gws_barrier v0 gds", "has a grid barrier"),
        ("global_load_dword v1, v[2:3], off", "waits for global memory 2 times"),
    ],
)
def test_shortfalls_of_amd_code(added, fault):
    (kernel,) = hip_kernels(AMD_LISTING.replace("vmcnt(0)", f"vmcnt(0)\n{added}"))
    faults = " ".join(faults_of(kernel, KIND, "gfx942", "float32"))
    assert fault in faults if fault else not faults
