"""Reads the compilers' listings, nvdisasm's and clang's, into kernels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Dialect(NamedTuple):
    """Patterns for a vendor's instructions."""

    jump: str  # captures the label
    never_falls_through: str
    barrier: str
    global_access: str
    sixteen_bytes: str
    one_byte: str
    one_word: str
    global_store: str
    pipeline_read: str
    division: str  # there is no such instruction: it is a reciprocal or a call
    reciprocal: str  # of a float, as an activation takes it


CUDA = Dialect(
    jump=r"\b(?:BRA|CALL)\b.*`\((\.L\S+)\)",  # ptxas makes some long jumps with CALL
    never_falls_through=r"^(BRA `|EXIT|RET)",
    barrier=r"\bBAR\.",
    global_access=r"\b(LDG|LDGSTS|STG|LD|ST)\.",
    sixteen_bytes=r"\.128\b",
    one_byte=r"\.U8\b",
    one_word=r"\.E(\.(LTC128B|CONSTANT))* ",
    global_store=r"\bSTG?\.",
    pipeline_read=r"\bLDS\.128",
    division=r"MUFU\.RCP|\bCALL\b(?!.*\.L_)",
    reciprocal=r"MUFU\.RCP\b",
)
HIP = Dialect(
    jump=r"^s_c?branch\w* (\S+)",
    never_falls_through=r"^(s_branch|s_endpgm)",
    barrier=r"^s_barrier",
    global_access=r"^(global|flat|buffer)_(load|store)",
    sixteen_bytes=r"dwordx4",
    one_byte=r"_u?byte",
    one_word=r"_dword ",
    global_store=r"^(global|flat|buffer)_store",
    pipeline_read=r"^ds_read_b128",
    division=r"^v_rcp|^s_swappc",
    reciprocal=r"^v_rcp_f32",
)


class Instruction(NamedTuple):
    """Or a label. A load from global memory holds a counter, which later instructions wait for."""

    text: str
    loads: frozenset[int] = frozenset()
    waits_for: frozenset[int] = frozenset()

    @property
    def is_label(self) -> bool:
        return self.text.endswith(":")


@dataclass
class Kernel:
    name: str  # mangled
    registers: int
    spilled: int  # bytes of scratch and spilled registers, together
    code: list[Instruction]


NO_COUNTER = 7  # what an asynchronous copy holds: only the loop waits for it


def _cuda_code(body: str) -> Iterator[Instruction]:
    """From `nvdisasm -hex`. The second word of an instruction has the scoreboard that its result
    holds in bits 46 to 48, and those that it waits for in bits 52 to 57."""
    pattern = r"^(\S+:)$|^ +/\*\w+\*/ +(.*?) *;.*\n +/\* (0x\w+) \*/"
    for label, text, word in re.findall(pattern, body, re.MULTILINE):
        if label:
            yield Instruction(label)
            continue
        holds, waits = int(word, 16) >> 46 & 7, int(word, 16) >> 52
        loads = [holds] if re.search(r"\bLDG?\.", text) else [NO_COUNTER] * ("LDGSTS" in text)
        yield Instruction(text, frozenset(loads), frozenset(i for i in range(6) if waits >> i & 1))


def _hip_code(body: str) -> Iterator[Instruction]:
    """All vector loads share one counter."""
    for line in body.splitlines():
        if text := line.partition(";")[0].strip():
            loads = [0] * bool(re.match(r"(global|flat|buffer)_load", text))
            yield Instruction(text, frozenset(loads), frozenset([0] * ("vmcnt" in text)))


def cuda_kernels(listing: str, ptxas_report: str) -> Iterator[Kernel]:
    pattern = r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) reg"
    for name, stack, spills, registers in re.findall(pattern, ptxas_report, re.DOTALL):
        body = listing.split(f".text.{name}:")[1].split("//-----")[0]
        yield Kernel(name, int(registers), int(stack) + int(spills), list(_cuda_code(body)))


def hip_kernels(listing: str) -> Iterator[Kernel]:
    for entry in listing.split("amdhsa.kernels:")[1].split("  - .agpr_count:")[1:]:
        facts = dict(re.findall(r"^    \.(\w+): +(\S+)", entry, re.MULTILINE))
        spills = ("private_segment_fixed_size", "sgpr_spill_count", "vgpr_spill_count")
        body = listing.split(f"\n{facts['name']}:")[1].split(".Lfunc_end")[0]
        spilled = sum(int(facts[s]) for s in spills)
        yield Kernel(facts["name"], int(facts["vgpr_count"]), spilled, list(_hip_code(body)))
