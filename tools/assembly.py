"""Reads the compilers' listings, nvdisasm's and clang's, into kernels and their inner loops."""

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
    store: str
    ring_read: str
    division: str  # there is no such instruction: it is a reciprocal or a call


CUDA = Dialect(
    jump=r"\b(?:BRA|CALL)\b.*`\((\.L\S+)\)",  # ptxas makes some long jumps with CALL
    never_falls_through=r"^(BRA `|EXIT|RET)",
    barrier=r"\bBAR\.",
    global_access=r"\b(LDG|LDGSTS|STG|LD|ST)\.",
    sixteen_bytes=r"\.128\b",
    one_byte=r"\.U8\b",
    store=r"\bSTG?\.",
    ring_read=r"\bLDS\.128",
    division=r"MUFU\.RCP|\bCALL\b(?!.*\.L_)",
)
HIP = Dialect(
    jump=r"^s_c?branch\w* (\S+)",
    never_falls_through=r"^(s_branch|s_endpgm)",
    barrier=r"^s_barrier",
    global_access=r"^(global|flat|buffer)_(load|store)",
    sixteen_bytes=r"dwordx4",
    one_byte=r"_u?byte",
    store=r"_store",
    ring_read=r"^ds_read_b128",
    division=r"^v_rcp|^s_swappc",
)


@dataclass
class Kernel:
    name: str  # mangled
    registers: int
    spilled: int  # bytes of scratch and spilled registers, together
    lines: list[str]


def _code(text: str) -> list[str]:
    lines = (re.sub(r"/\*.*?\*/|;.*", "", line).strip() for line in text.splitlines())
    return [line for line in lines if line]


def cuda_kernels(listing: str, ptxas_report: str) -> Iterator[Kernel]:
    pattern = r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) reg"
    for name, stack, spills, registers in re.findall(pattern, ptxas_report, re.DOTALL):
        body = listing.split(f".text.{name}:")[1].split("//-----")[0]
        yield Kernel(name, int(registers), int(stack) + int(spills), _code(body))


def hip_kernels(listing: str) -> Iterator[Kernel]:
    for entry in listing.split("amdhsa.kernels:")[1].split("  - .agpr_count:")[1:]:
        facts = dict(re.findall(r"^    \.(\w+): +(\S+)", entry, re.MULTILINE))
        spills = ("private_segment_fixed_size", "sgpr_spill_count", "vgpr_spill_count")
        body = listing.split(f"\n{facts['name']}:")[1].split(".Lfunc_end")[0]
        yield Kernel(
            facts["name"], int(facts["vgpr_count"]), sum(int(facts[s]) for s in spills), _code(body)
        )


def _reachable(start: int, edges: dict[int, list[int]]) -> set[int]:
    seen: set[int] = set()
    pending = list(edges[start])
    while pending:
        if (line := pending.pop()) not in seen:
            seen.add(line)
            pending += edges[line]
    return seen


def steady_loops(lines: list[str], dialect: Dialect) -> list[list[str]]:
    """The loops that read the ring and pass no barrier: the summing pass and the writing pass."""
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.endswith(":")}
    after: dict[int, list[int]] = {i: [] for i in range(len(lines) + 1)}
    before: dict[int, list[int]] = {i: [] for i in after}
    for i, line in enumerate(lines):
        jump = re.search(dialect.jump, line)
        targets = [labels[jump[1]]] if jump else []
        if not re.search(f"{dialect.never_falls_through}|{dialect.barrier}", line):
            targets.append(i + 1)
        for target in targets:
            after[i].append(target)
            before[target].append(i)
    loops: list[set[int]] = []
    for i, line in enumerate(lines):
        if re.search(dialect.ring_read, line) and not any(i in loop for loop in loops):
            loops.append(_reachable(i, after) & _reachable(i, before))
    return [[lines[i] for i in sorted(loop)] for loop in loops if loop]
