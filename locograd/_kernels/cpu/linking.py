"""Has numba compile a helper only as far as LLVM IR, for the kernels that call it to link.

By itself it would optimise each helper and make its machine code, and do both again in every function above it.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import codegen, compiler

_Library: Any = codegen.JITCodeLibrary  # numba has no annotations for these
_Compiler: Any = compiler.Compiler


class _LinkOnly(_Library):  # type: ignore[misc]
    _final_module: Any

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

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


class HelperPipeline(_Compiler):  # type: ignore[misc]
    """For numba's `pipeline_class`. Python cannot call what it compiles."""

    def __init__(self, typing_context: Any, target_context: Any, library: Any, *others: Any) -> None:
        super().__init__(typing_context, target_context, _LinkOnly(target_context.codegen(), "helper"), *others)
