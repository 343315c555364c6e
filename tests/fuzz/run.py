"""Fuzzes the spec loader and the expression parser with atheris. Nothing but a GraphcError may come out.

    python tests/fuzz/run.py [SECONDS [FOLDER]]

FOLDER keeps the corpus from run to run, and gets one input for each kind of finding. Keep those in test_findings.py.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import traceback
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["graphc"]):
    import graphc
    from graphc.compiler import dims
    from graphc.compiler.expressions import evaluate
    from graphc.compiler.ops import OPS
    from graphc.compiler.spec.loader import shipped_specs
    from graphc.compiler.spec.text import source

import mutations

SHARES = {"trees": 0.7, "text": 0.2, "expressions": 0.1}
FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("*/*.yaml"))
SIZES = {"n": 5, "m": 3}
SYNTAX = b"&a |*a|<<: |? |- |: |, |[|]|{|}|!!int |!!float |!!set |!x |>\n|"
SYNTAX += b"""\t|\n|  |'|"|\\u|---\n|%YAML 1.1\n|#|0x|.inf|\xff\xfe"""


class Names(dict):
    def lookup(self, name):
        if name not in self:
            raise graphc.GraphcError(name)
        return self[name]


def check_expression(data):
    """A size over the dims must also come to what the same expression gives for numbers."""
    text, params = data.decode(errors="replace"), {"k": 4, "e": 1e-5, "t": "word"}
    size = evaluate(text, Names(params, **{name: dims.symbol(name) for name in SIZES}))
    number = evaluate(text, Names(params, **SIZES))
    if isinstance(size, dims.Dim) and abs(number) < 2**40 and not set(text.replace("//", "")) & set("./e"):
        assert dims.substitute(size, SIZES) == number


def check_spec(data, folder):
    path = folder / ("fuzzed.json" if data.startswith(b"{") else "fuzzed.yaml")
    path.write_bytes(data)
    graphc.load(path)


def fuzz(kind, seconds, folder):
    corpus, specs = folder / kind, folder / "specs"
    corpus.mkdir(parents=True, exist_ok=True)
    shutil.copytree(shipped_specs()["mlp"].parent, specs, dirs_exist_ok=True)
    for path in FIXTURES:
        shutil.copy(path, specs)
    paths = sorted(path for path in specs.rglob("*.yaml") if path.stem != "fuzzed")
    trees = [source.read(path).data for path in paths] + [c.spec(name) for name, op in OPS.items() for c in op.cases]
    for tree in trees:
        tree.get("params", {}).update({"depth": 2} if "depth" in tree.get("params", {}) else {})
    pieces = [b"\n".join(path.read_bytes().split(b"\n")[at : at + 6]) for path in paths for at in range(0, 60, 6)]
    seeds = {"trees": [json.dumps(tree).encode() for tree in trees], "text": pieces, "expressions": [b"n * k // 2"]}
    for number, seed in enumerate(seeds[kind]):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutator(data, most, seed):
        random = Random(seed)
        if kind == "expressions" and random.random() < 0.5:
            return mutations.expression(random, [*SIZES, *SIZES, "k", "e", "t"], 4).encode()[:most]
        if kind == "text" and random.random() < 0.5:
            at = random.randint(0, len(data))
            return (data[:at] + random.choice(SYNTAX.split(b"|")) + data[at:])[:most]
        if kind == "trees" and random.random() < 0.98:
            with contextlib.suppress(ValueError):
                tree = json.loads(data)
                for _ in range(random.choice([1, 1, 2, 3])):
                    mutations.mutate(random, tree, trees)
                return json.dumps(tree).encode()[:most]
        return atheris.Mutate(data, most)

    def run(data):
        try:
            check_expression(data) if kind == "expressions" else check_spec(data, specs)
        except graphc.GraphcError as error:
            str(error)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            path = folder / f"finding-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not path.exists():
                path.write_bytes(data)
                traceback.print_exc()

    flags = [f"-max_total_time={seconds}", "-timeout=60", "-max_len=20000", "-len_control=0", "-print_final_stats=1"]
    flags += ["-verbosity=0", f"-artifact_prefix={folder}/finding-"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], run, custom_mutator=mutator)
    atheris.Fuzz()


def main(seconds="300", folder="build/fuzz", kind=None):
    if kind is not None:
        return fuzz(kind, seconds, Path(folder))
    for old in Path(folder).glob("finding-*"):
        old.unlink()
    commands = (
        [sys.executable, __file__, str(int(float(seconds) * part) or 1), folder, k] for k, part in SHARES.items()
    )
    failed = sum(subprocess.run(command, check=False).returncode != 0 for command in commands)
    print(*(findings := sorted(Path(folder).glob("finding-*"))), f"{len(findings)} finding(s)", sep="\n")
    return int(bool(failed or findings))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
