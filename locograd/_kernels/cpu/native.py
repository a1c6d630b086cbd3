"""Compiles a function that is emitted as LLVM IR, through the kernel cache.

It goes without numba, whose import, type inference and wrappers take several times as long as such a kernel does.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import llvmlite
import numpy as np
from llvmlite import binding, ir

from locograd._base.dtypes import INT64
from locograd._kernels.cache import digest, load, save
from locograd._kernels.cpu.simd.values import Code, Value, llvm_type

_THREE_WORDS = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
_LOCK = threading.RLock()
_ADDRESSES: dict[str, int] = {}


class TableKernel(NamedTuple):
    """A kernel from three integers to one: it takes a table's length and address, and the `id` of a tuple of arrays.

    Other threads can call it by its `address`, without the GIL.
    """

    call: Callable[[int, int, int], int]
    address: int


def native_table_kernel(emit: Callable[[Value, Value, Value], Value | None], key: str) -> TableKernel:
    address = native_function(emit, 3, key)
    return TableKernel(_THREE_WORDS(address), address)


def native_function(emit: Callable[..., Value | None], arity: int, key: str) -> int:
    """The address of a C function from so many 64-bit integers to one, whose body `emit` writes.

    `key` must identify it. No product and sum are merged unless it says so, so a value is the same in every kernel.
    """
    with _LOCK:
        # The code has the layout of Python's objects in it, and constants that NumPy computed.
        key = f"{key} {_target()} {llvmlite.__version__} {np.__version__} {sys.version}"
        if (name := f"kernel_{digest(key.encode())}") not in _ADDRESSES:
            machine, engine = _machine_and_engine()
            if (code := load(key)) is None:
                save(key, code := _object_code(_module(emit, arity, name), machine))
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _ADDRESSES[name] = engine.get_function_address(name)
        return _ADDRESSES[name]


@cache
def _target() -> tuple[str, str, str]:
    """The triple, the processor and its features. numba's variables for those hold here too."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None and name != "generic":
        try:
            found = binding.get_host_cpu_features()
        except RuntimeError:
            found = {}
        has_avx = os.environ.get("NUMBA_ENABLE_AVX") != "0"
        usable = {each: is_on and (has_avx or not each.startswith("avx")) for each, is_on in found.items()}
        features = ",".join(f"{'+' if is_on else '-'}{each}" for each, is_on in sorted(usable.items()))
    return binding.get_process_triple(), name or binding.get_host_cpu_name(), features or ""


@cache
def _machine_and_engine() -> tuple[Any, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, processor, features = _target()
    target = binding.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "pic" if target.name.startswith("ppc") else "default"
    machine = target.create_target_machine(processor, features, opt=3, reloc=relocation, jit=True)
    empty = binding.parse_assembly("")
    empty.triple = triple
    return machine, binding.create_mcjit_compiler(empty, machine)


def _module(emit: Callable[..., Value | None], arity: int, name: str) -> Any:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(llvm_type(INT64), [llvm_type(INT64)] * arity), name)
    function.attributes.add("nounwind")
    code = Code(ir.IRBuilder(function.append_basic_block()))
    result = emit(*(Value(code, argument, INT64) for argument in function.args))
    code.builder.ret((code.constant(0, INT64) if result is None else result).llvm)
    return module


def _object_code(source: Any, machine: Any) -> bytes:
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = binding.parse_assembly(str(source))
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # vectors are explicit
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
