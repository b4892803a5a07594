#!/usr/bin/env python3
"""Prints what the compiler made of each CUDA kernel, which is as near to its speed as one gets without a GPU.

Usage, after make: dev/sass.py build/kernels/cuda/kernels.o
It needs cuobjdump and nvdisasm on the PATH: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm.

A kernel that is limited by memory needs several loads in flight in each thread, few instructions for each element,
and no registers spilled to the stack. For each kernel this prints its registers and stack bytes. Then, for the whole
kernel and for each loop that loads from global memory, it prints:

  instructions   as listed, so both sides of a branch count
  wide, narrow   loads of 16 bytes, and of less
  in flight      the most wide loads that are issued before the result of any of them is used
  an element     instructions for each bf16 value that the wide loads bring
"""

import argparse
import re
import subprocess
from dataclasses import dataclass


@dataclass
class Instruction:
    address: int
    name: str
    operands: str

    @property
    def is_load(self) -> bool:
        return self.name.startswith("LDG")

    @property
    def is_wide_load(self) -> bool:
        return self.is_load and ".128" in self.name

    def registers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def loads_in_flight(code: list[Instruction]) -> int:
    """A thread stalls at the first instruction that touches a register which a load has yet to fill."""
    pending: set[int] = set()
    count = most = 0
    for instruction in code:
        if pending.intersection(instruction.registers()):
            pending, count = set(), 0
        if instruction.is_wide_load:
            first = instruction.registers()[0]
            pending.update(range(first, first + 4))
            count += 1
            most = max(most, count)
    return most


def loops_of(code: list[Instruction]) -> list[list[Instruction]]:
    """A loop is the code between a backward branch and its target."""
    loops = []
    for branch in code:
        target = re.search(r"0x([0-9a-f]+)$", branch.operands)
        if branch.name.startswith("BRA") and target:
            body = [each for each in code if int(target[1], 16) <= each.address <= branch.address]
            # A branch back from behind the kernel's end returns from a rare path that was moved out of line.
            if any(each.is_load for each in body) and not any(each.name == "RET.REL.NODEC" for each in body):
                loops.append(body)
    return loops


def describe(label: str, code: list[Instruction]) -> str:
    wide = sum(each.is_wide_load for each in code)
    narrow = sum(each.is_load for each in code) - wide
    each_element = f"{len(code) / (8 * wide):5.1f}" if wide else "    -"
    return (
        f"  {label:<16} {len(code):5} instructions {wide:3} wide {narrow:3} narrow "
        f"{loads_in_flight(code):3} in flight {each_element} an element"
    )


def report(path: str, architecture: str, wanted: str) -> None:
    usage = output_of("cuobjdump", "-arch", architecture, "-res-usage", path)
    resources = {name: rest for name, *rest in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)}
    for listing in output_of("cuobjdump", "-arch", architecture, "-sass", path).split("Function : ")[1:]:
        symbol = listing.split()[0]
        name = re.sub(r"^void |gpu::|\(anonymous namespace\)::", "", output_of("c++filt", symbol)).split("(")[0]
        if not re.search(wanted, name):
            continue
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\S+)\s*(.*?)\s*;", listing)
        code = [Instruction(int(address, 16), *rest) for address, *rest in lines if rest[0] != "NOP"]
        registers, stack = resources[symbol]
        print(f"{name}: {registers} registers, {stack} bytes of stack")
        print(describe("whole", code))
        for loop in loops_of(code):
            print(describe(f"loop {loop[0].address:x}-{loop[-1].address:x}", loop))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("objects", nargs="+", help="object files that nvcc made")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--kernels", default="", help="a regular expression for the kernels' names")
    arguments = parser.parse_args()
    for path in arguments.objects:
        report(path, arguments.arch, arguments.kernels)


if __name__ == "__main__":
    main()
