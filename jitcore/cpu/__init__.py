"""CPU kernels and the threads that run them. docs/architecture.md shows how to add one."""

from jitcore.cpu.arguments import Address, Elements, Function, Matrix, Record, Vector, address_of
from jitcore.cpu.helpers import emitter, helper
from jitcore.cpu.kernels import ELEMENTS_PER_THREAD, CpuKernel, kernel, kernel_template, threads_for
from jitcore.cpu.native import cpu_name
from jitcore.cpu.threads import get_num_threads, run_tasks, set_num_threads

__all__ = [
    "ELEMENTS_PER_THREAD",
    "Address",
    "CpuKernel",
    "Elements",
    "Function",
    "Matrix",
    "Record",
    "Vector",
    "address_of",
    "cpu_name",
    "emitter",
    "get_num_threads",
    "helper",
    "kernel",
    "kernel_template",
    "run_tasks",
    "set_num_threads",
    "threads_for",
]
