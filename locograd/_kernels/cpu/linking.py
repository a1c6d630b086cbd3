"""Has numba optimise the code of a kernel and its helpers once, when it has been linked.

By itself it would optimise each function alone, then each helper with all that it calls, make machine code of that,
and do so again in every function above it.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import codegen, compiler

_Library: Any = codegen.JITCodeLibrary  # numba has no annotations for these
_Compiler: Any = compiler.Compiler


class _KernelLibrary(_Library):  # type: ignore[misc]
    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout


class _HelperLibrary(_KernelLibrary):
    _final_module: Any

    def _optimize_final_module(self) -> None:
        whole, stub = self._final_module, self.create_ir_module(self.name)
        for function in whole.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                function.linkage = "linkonce_odr"
        for variable in whole.global_variables:
            if variable.linkage == binding.Linkage.common:  # a function's environment, which numba will set
                slot = ir.GlobalVariable(stub, ir.IntType(64), variable.name)
                slot.linkage, slot.initializer = "common", ir.IntType(64)(0)
        self._shared_module, self._final_module = whole, binding.parse_assembly(str(stub))


class KernelPipeline(_Compiler):  # type: ignore[misc]
    """For numba's `pipeline_class`."""

    library_class = _KernelLibrary

    def __init__(self, typing_context: Any, target_context: Any, _: Any, *others: Any) -> None:
        library = self.library_class(target_context.codegen(), "kernel")
        library.enable_object_caching()
        super().__init__(typing_context, target_context, library, *others)


class HelperPipeline(KernelPipeline):
    """It stops at LLVM IR, so only other compiled code can call the function."""

    library_class = _HelperLibrary
