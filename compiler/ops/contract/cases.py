"""The examples that each op carries. The tests run every one on every target."""

from __future__ import annotations

from typing import Any

from ...dtypes import Scalar

CASE_DIMS = {"n": 7, "b": 3}


class Case:
    """Operands and attributes, as in `Case("[n, 32]", "weight [32]", eps=1e-6)`.

    An operand is a number, or `[weight|state] [DTYPE][SHAPE]`. A shape may use the free dims `n` and `b`.
    """

    def __init__(self, *operands: str | Scalar, outputs: int = 1, writes: bool = False, **attributes: Any) -> None:
        self.operands = operands
        self.writes = writes
        self.outputs = outputs
        self.attributes = attributes

    def spec(self, op: str) -> dict[str, Any]:
        """A spec of one node. Operands that are state are written back, with `writes` or if it has no other output."""
        sections: dict[str, dict[str, Any]] = {"inputs": {}, "weights": {}, "state": {}}
        operands: list[str | Scalar] = []
        for position, operand in enumerate(self.operands):
            if isinstance(operand, str):
                head, _, shape = operand.rstrip("]").partition("[")
                kind, _, dtype = head.rpartition(" ")
                operand = f"x{position}"
                sections[{"": "inputs", "weight": "weights", "state": "state"}[kind]][operand] = {
                    "shape": [size.strip() for size in shape.split(",") if size],
                    "dtype": dtype or "default",
                }
            operands.append(operand)
        outputs = [f"y{position}" for position in range(self.outputs)]
        written = list(sections["state"]) if self.writes or not outputs else []
        node = {"op": op, "in": operands, "out": outputs + written, **self.attributes}
        return {"graphc": 1, "name": f"{op}_case", "dims": CASE_DIMS, **sections, "nodes": [node], "outputs": outputs}

    def __str__(self) -> str:
        words = [*map(str, self.operands), *(f"{key}={value}" for key, value in self.attributes.items())]
        return "-".join(words).replace("weight ", "w").replace(" ", "")


class Rejects(Case):
    """A mistake, and a piece of the message that it must get."""

    def __init__(self, *operands: str | Scalar, error: str, **attributes: Any) -> None:
        super().__init__(*operands, **attributes)
        self.error = error
