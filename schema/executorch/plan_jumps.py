"""Turns the jumps of one of ExecuTorch's plans back into `cond` and `while_loop` nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from delegate.schema.binary.flat import Table
from delegate.schema.building import located
from delegate.schema.errors import FormatError
from delegate.schema.executorch.plan_values import Address, PlanValues
from delegate.schema.graph import Argument, Block, Node, NumberInfo, Ref, TensorInfo
from delegate.schema.limits import check_depth, pick
from delegate.schema.walk import refs

_STACK_ROW = "executorch_prim::et_copy_index"
# In a loop, these change their first argument from one step to the next.
_CARRYING = (_STACK_ROW, "aten::copy_")


class Jumps:
    """Reads a chain's jumps, and passes every other instruction to `execute`."""

    def __init__(self, values: PlanValues, chain: Table, execute: Callable[[Table], None]) -> None:
        self.values = values
        self.builder = values.builder
        self.execute = execute
        self.instructions: list[Table] = [wrapper.value for wrapper in chain.instructions]
        self.loop_ends = {
            jump.destination: position
            for position, jump in enumerate(self.instructions)
            if jump.kind == "JumpFalse" and jump.destination <= position
        }
        self.depth = 0
        self.steps: Argument = None  # of the loop whose first step is being read

    def run(self, start: int, end: int) -> None:
        check_depth(4 * self.depth, "branches and loops")
        self.depth += 1
        position = start
        while position < end:
            instruction = self.instructions[position]
            self.builder.budget.spend(16 + len(getattr(instruction, "args", ())))
            with located(f"instruction {position}"):
                if self.loop_ends.get(position, end) < end:
                    position = self._loop(position, self.loop_ends[position])
                elif instruction.kind == "JumpFalse":
                    position = self._forward_jump(position, end)
                else:
                    is_row = self._operator(instruction) == _STACK_ROW
                    (self._stack_row if is_row else self.execute)(instruction)
                    position += 1
        self.depth -= 1

    def _operator(self, instruction: Table) -> str:
        if instruction.kind != "KernelCall" or len(instruction.args) < 3:
            return ""
        return str(pick(self.values.plan.operators, instruction.operator, "operator").name)

    def _block(
        self, start: int, end: int, given: Mapping[int, Ref]
    ) -> tuple[list[Node], Mapping[int | Address, Argument]]:
        """Reads instructions into a new block, and returns its nodes and what they assigned."""
        values = self.values
        values.current = values.current.new_child()
        for index, ref in given.items():
            values.write(index, ref)
        with self.builder.block() as nodes:
            self.run(start, end)
        assigned, values.current = values.current.maps[0], values.current.parents
        return nodes, assigned

    def _operands(self, nodes: Sequence[Node], outputs: Iterable[Argument]) -> dict[Ref, None]:
        """What a block reads from outside, apart from constants."""
        made = {ref for node in nodes for ref in node.outputs}
        states = {*self.values.states.values(), *(s.value for s in self.builder.method.states)}
        self.builder.budget.spend(len(states))
        operands: dict[Ref, None] = {}
        for ref in refs([*(node.args for node in nodes), *outputs]):
            stored = getattr(self.builder.info(ref), "data", None) is not None
            if ref not in made and (not stored or ref in states):
                operands[ref] = None
        return operands

    def _new_values(self, indices: Iterable[int]) -> dict[int, Ref]:
        describe = self.values.describe
        return {index: self.builder.new(describe(index) or NumberInfo()) for index in indices}

    def _add(self, name: str, args: tuple[Argument, ...], results: dict[int, Ref]) -> None:
        self.builder.add(Node(name, args, tuple(results.values())))
        for index, ref in results.items():
            self.values.write(index, ref)

    def _forward_jump(self, position: int, end: int) -> int:
        """Follows a jump with a known condition, or reads both branches. Returns the next index."""
        jump = self.instructions[position]
        condition, target = self.values.read(jump.condition), int(jump.destination)
        if not position < target <= end or not isinstance(condition, bool | Ref):
            raise FormatError(f"the jump to {target} has a damaged target or condition")
        if isinstance(condition, bool):
            return position + 1 if condition else target
        skip = self.instructions[target - 1]
        is_skip = skip.kind == "JumpFalse" and self.values.read(skip.condition) is False
        if not is_skip or not target <= skip.destination <= end:
            raise FormatError("the jumps do not form the two branches of a cond")

        spans = (position + 1, target - 1), (target, skip.destination)
        branches = [self._block(first, last, {}) for first, last in spans]
        merged = [key for key in branches[0][1] if isinstance(key, int) and key in branches[1][1]]
        parts = [(tuple(nodes), tuple(map(last.__getitem__, merged))) for nodes, last in branches]
        operands = tuple(self._operands(*parts[0]) | self._operands(*parts[1]))
        blocks = [Block(operands, *part) for part in parts]
        self._add("cond", (condition, *blocks, operands), self._new_values(merged))
        return int(skip.destination)

    def _loop(self, start: int, end: int) -> int:
        """A map or scan, which ends with `eq(counter, steps)` and a jump back.

        Its first step is read in line, which gives the shapes of what the other steps carry.
        """
        values, test = self.values, self.instructions[end - 1]
        if self._operator(test) != "executorch_prim::eq" or end == start:
            raise FormatError("the jump back does not form a map or a scan")
        outer_steps, self.steps = self.steps, values.read(test.args[1])
        self.run(start, end)

        body, counter = self.instructions[start:end], test.args[0]
        changed = [counter, *(call.args[0] for call in body if self._operator(call) in _CARRYING)]
        carried = self._new_values(dict.fromkeys(changed))
        initial = tuple(values.read(index) for index in carried)
        steps, self.steps = self.steps, None
        nodes, assigned = self._block(start, end, carried)
        self.steps = outer_steps
        if assigned[counter] == carried[counter]:
            raise FormatError("the loop never advances its counter")

        with self.builder.block() as check:
            more = self.builder.call("lt", (carried[counter], steps), NumberInfo("bool"))
        outputs = tuple(assigned[index] for index in carried)
        inputs = dict.fromkeys(carried.values()) | self._operands(check + nodes, outputs)
        blocks = (
            Block(tuple(inputs), tuple(check), (more,)),
            Block(tuple(inputs), tuple(nodes), outputs),
        )
        others = tuple(inputs)[len(carried) :]
        self._add("while_loop", (*blocks, initial, others), self._new_values(carried))
        return end + 1

    def _stack_row(self, call: Table) -> None:
        values, builder = self.values, self.builder
        stacked = values.tensor_info(call.args[0])
        row, step = values.read(call.args[1]), values.read(call.args[2])
        if self.steps is None:
            args = (values.read(call.args[0]), row, 0, step)
            result = builder.call("aten.select_scatter.default", args, stacked)
        else:  # the first row is a placeholder for the later ones
            one = TensorInfo(stacked.dtype, (1, *stacked.shape[1:]))
            row = builder.call("aten.unsqueeze_copy.default", (row, 0), one)
            sizes = (self.steps, *[-1] * (len(stacked.shape) - 1))
            result = builder.call("aten.expand_copy.default", (row, sizes, False), stacked)
        values.write(call.args[0], result)
