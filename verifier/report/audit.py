"""The result of an audit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...compiler.ir import Node
from ...compiler.ops.contract.mistakes import Mistake
from .verification import Heading


@dataclass(eq=False)
class Fault:
    """One mistake at one node."""

    node: Node
    kind: str
    says: str
    noise: bool
    matters: bool
    """It can change the node's result, at these sizes."""
    node_by_node: bool = False
    end_to_end: bool | None = False
    """Whether that stage fails with the fault planted. None if it was not tried in every variant."""
    in_outputs: bool = False
    """End to end it shows in an output, and not in the state alone."""
    exposed_by: str | None = None
    """For an unseen fault, a change to the verification that was tried and saw it."""
    hidden_by_outliers: bool = False
    """Node by node it is seen on plain data, and not on the same data with outliers."""
    needs_outliers: bool = False
    """It changes the result on data with outliers, and on none of the other data."""

    @classmethod
    def of(cls, node: Node, mistake: Mistake) -> Fault:
        return cls(node, mistake.kind, mistake.says, bool(mistake.noise), matters=mistake.rare)

    @property
    def seen(self) -> bool:
        return self.node_by_node or bool(self.end_to_end)

    def to_dict(self) -> dict[str, Any]:
        node = self.node
        return {"node": node.name, "op": node.op.name, "source": str(node.span), "kind": self.kind, "fault": self.says}


@dataclass
class Audit(Heading):
    planted: list[Fault]

    @property
    def faults(self) -> list[Fault]:
        return [fault for fault in self.planted if fault.matters or fault.seen]

    @property
    def harmless(self) -> list[Fault]:
        """Those that cannot change the result at these sizes, or only on data with outliers."""
        return [fault for fault in self.planted if not fault.matters and not fault.seen]

    @property
    def unseen(self) -> list[Fault]:
        return [fault for fault in self.faults if not fault.seen]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "passed": not self.unseen,
            "faults": [
                fault.to_dict()
                | {"seen": fault.seen, "seen_node_by_node": fault.node_by_node, "seen_end_to_end": fault.end_to_end}
                | {"seen_in_outputs": fault.end_to_end and fault.in_outputs, "exposed_by": fault.exposed_by}
                | {"hidden_by_outliers": fault.hidden_by_outliers}
                for fault in self.faults
            ],
            "no_effect": [fault.to_dict() | {"needs_outliers": fault.needs_outliers} for fault in self.harmless],
        }
