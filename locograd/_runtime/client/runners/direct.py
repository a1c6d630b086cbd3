"""The runner for a small plan that this process repeats: all its tasks are linked into one Python function."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from locograd._backends.cuda import on_host
from locograd._backends.namespace import HOST, Array, Namespace
from locograd._base.chunks import ChunkIndex
from locograd._ops.math.elementwise import Elementwise
from locograd._plan.codegen.program import with_frees
from locograd._plan.cost import peak_bytes
from locograd._plan.data import Instruction, Plan, Work
from locograd._plan.grid import region_at
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Job
from locograd._runtime.common.binding import bound_to, op_of
from locograd._runtime.common.execute import OpFailure, argument_indices, copy_if_view, run_instructions

_MOST_BYTES = 64 << 20  # a larger plan takes long enough to want a progress bar and a check of its memory
_LARGEST_FOLDED = 4 << 10  # bytes of a value that is computed once and kept with the plan
_QUIET = np.errstate(all="ignore")


class DirectPlan:
    """Computes what `job` does, for other payloads in the slots `varying`. It keeps none of those."""

    def __init__(self, job: Job, varying: Sequence[int]) -> None:
        self._job = Job(job.plan, [], job.origins, job.specs, job.fetched, job.key)
        linker = _Linker(job.plan, len(job.payloads))
        known = {slot: each for slot, each in enumerate(job.payloads) if each is not None and slot not in varying}
        try:
            remaining = copy_context().run(_QUIET(_fold_constants), linker, known)
        except OpFailure as failure:
            job.fail(failure)
        self._instructions = with_frees(remaining, {*linker.results, *known})
        self._function = _QUIET(_as_function(self._instructions, varying, known, linker.results))

    @staticmethod
    def suits(job: Job) -> bool:
        """Whether each value is one piece, made by one call."""
        plan, works = job.plan, [work for task in job.plan.tasks for work in task.works]
        return (
            not (plan.is_threaded or job.shuffles or job.key.machine.only_gpus)
            and peak_bytes(plan) <= min(_MOST_BYTES, job.budget // 4)
            and all(task.works and not task.sends for task in plan.tasks)
            and all(len(result.pieces) == 1 for result in plan.results)
            and not any(len(work.points) != 1 or work.carried or plan.programs[work.program].tiling for work in works)
            and all(len(each.parts) == 1 for work in works for _, assemblies in work.points for each in assemblies)
        )

    def run(self, payloads: Sequence[Any]) -> list[Array]:
        """The results. They may share memory with the inputs, so nobody may write to them."""
        results = copy_context().run(self._function, *payloads)
        if type(results) is not list:
            error, number = results
            self._job.fail(OpFailure(self._instructions[number].name, self._instructions[number].origin, error))
        return [each if each.base is None else copy_if_view(HOST, each) for each in results]


class _Linker:
    """Numbers the values of all a plan's programs in one series, which begins with the slots."""

    def __init__(self, plan: Plan, slots: int) -> None:
        self.count = slots
        self.instructions: list[Instruction] = []
        self.users: set[int] = set()  # the origins of ops that may run a user's code, which need not be pure
        self._plan = plan
        self._held = {piece: self._add("input", partial(_chunk, at), slot) for piece, (slot, at) in plan.given.items()}
        for task in plan.tasks:
            for work in task.works:
                self._link(work)
        self.results = [self._held[result.pieces[0]] for result in plan.results]

    def _add(self, name: str, call: Callable[..., Array], source: int) -> int:
        self.instructions.append(Instruction(name, call, (source,), (self.count,), None, -1))
        self.count += 1
        return self.count - 1

    def _part(self, source: int, index: Any, is_whole: bool) -> int:
        return source if is_whole else self._add("slice", lambda xp, array: array[index], source)

    def _link(self, work: Work) -> None:
        program, [(spot, assemblies)] = self._plan.programs[work.program], work.points
        number = [
            self._part(self._held[piece], source, self._plan.pieces[piece].shape == shape)
            for shape, _, [(piece, source, _, _)] in assemblies
        ]
        for (slot, index), (_, view) in zip(argument_indices(program, spot), program.arguments, strict=True):
            number.append(self._part(slot, index, region_at(view, spot) == tuple((0, each.length) for each in view)))
        number += range(self.count, self.count + program.registers - len(number))
        self.count += program.registers
        instructions = (*program.prologue, *program.body)
        self.users |= {x.origin for x in instructions if (op := op_of(x.call)) and (op.is_users or op.fixed_chunks)}
        for item in bound_to(spot, instructions):
            inputs, outputs = (tuple(number[register] for register in side) for side in (item.inputs, item.outputs))
            if (op := op_of(item.call)) and op.alias:
                number[item.outputs[0]] = inputs[0]
            else:
                self.instructions.append(item._replace(inputs=inputs, outputs=outputs, frees=()))
        self._held |= {piece: number[program.exports[export].register] for (export, _), piece in work.gives.items()}


def _chunk(index: ChunkIndex, xp: Namespace, dist_array: DistributedArray) -> Array:
    assert dist_array.arrays is not None
    return on_host(dist_array.arrays[index])


def _fold_constants(linker: _Linker, known: dict[int, Any]) -> list[Instruction]:
    """Adds to `known` the small values that no varying input reaches. Returns the other instructions."""
    registers: list[Any] = list(map(known.get, range(linker.count)))
    remaining = []
    for item in linker.instructions:
        if all(register in known for register in item.inputs) and item.origin not in linker.users:
            run_instructions(HOST, [item], registers, ())
            if item.name == "input" or all(registers[register].nbytes <= _LARGEST_FOLDED for register in item.outputs):
                known.update({register: registers[register] for register in item.outputs})
                continue
        remaining.append(item)
    return remaining


def _as_function(
    instructions: Sequence[Instruction], parameters: Sequence[int], known: dict[int, Any], results: Sequence[int]
) -> Callable[..., Any]:
    """It gives the list of results; or else an error, and the number of the instruction, which has a line to itself."""

    def listed(registers: Sequence[int]) -> str:
        return ", ".join(f"r{register}" for register in registers)

    names: dict[str, Any] = {"xp": HOST, "asarray": np.asarray, **{f"r{at}": value for at, value in known.items()}}
    lines = [f"def run({listed(parameters)}):", " try:"]
    for number, (_, call, inputs, outputs, _, _, frees) in enumerate(instructions):
        names[f"f{number}"], value = call, f"f{number}(xp, {listed(inputs)})"
        if isinstance(op := op_of(call), Elementwise) and op.ufunc:
            names[f"f{number}"], names[f"t{number}"] = op.ufunc, op.dtype
            value = f"f{number}({listed(inputs)}), t{number}"
        value = f"asarray({value})" if len(outputs) == 1 else value
        lines.append(f"  {listed(outputs)} = {value}{f'; del {listed(frees)}' * bool(frees)}")
    lines += [f"  return [{listed(results)}]", " except Exception as error:"]
    lines += ["  return error, error.__traceback__.tb_lineno - 3"]
    exec("\n".join(lines), names)
    function: Callable[..., Any] = names.pop("run")
    return function
