"""A case, the verdict on it, and the file that keeps one that failed."""

import json
from typing import NamedTuple

from graphc.compiler.spec.text import source
from graphc.compiler.spec.text.layout import as_yaml
from graphc.compiler.targets import Options


class Case(NamedTuple):
    """A spec, and how to build it."""

    spec: dict
    fuse: bool = True
    opset: int = 17
    xla: bool = False
    atb_api: str = "libatb_torch"

    def options(self, target):
        own = {"onnx": {"opset": self.opset}, "tensorflow": {"xla": self.xla}, "atb": {"atb_api": self.atb_api}}
        return Options(fuse=self.fuse, settings=own.get(target, {}))


class Verdict(NamedTuple):
    status: str
    """passed, refused, inconclusive or failed; or skipped, where the golden itself overflows or is undefined."""
    reason: str = ""

    @property
    def kind(self):
        """What a smaller case must share to count as the same failure."""
        return self.status, self.reason.partition(":")[0]


def save(path, case, target, reason):
    """A spec that graphc reads as it is. Its description holds the target and the options."""
    options = {key: value for key, value in case._asdict().items() if value != Case._field_defaults.get(key, value)}
    spec = {**case.spec, "description": json.dumps({"target": target, **options})}
    path.write_text(f"# {reason.splitlines()[0][:117]}\n{as_yaml(spec)}", encoding="utf-8")


def read(path):
    """The case and its target."""
    spec = source.read(path).data
    options = json.loads(spec["description"])
    target = options.pop("target")
    return Case(spec, **options), target
