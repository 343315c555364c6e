"""Changes to a spec's tree, which leave it readable and so reach the checks behind the parser."""

import copy

from graphc.compiler.ops import OPS
from graphc.compiler.spec import schema

FORMS = (schema.SpecForm, schema.NodeForm, schema.WeightForm)
KEYS = sorted(
    {key for form in FORMS for key in schema.keys_of(form)}
    | {key for op in OPS.values() for key in op.model_fields}
    | {*schema.INIT_KINDS, "text", "i"}
)
NUMBERS = [0, 1, -1, 2, 3, 7, -9, 64, 2**31, 2**63, -(2**63), 2**255, 0.5, -0.0, 1e-320, 1e308, -1e308]
WORDS = [
    "inf",
    "-inf",
    "inf - inf",
    "i",
    "default",
    "bool",
    "int8",
    "int64",
    "bfloat16",
    "",
    " ",
    "{",
    "{i}",
    "\0",
    "a.json",
]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<", "==", "and", "or"]
FUNCTIONS = ["min", "max", "abs", "sqrt", "log", "floor", "ceil", "-", "not "]


def expression(random, names, depth=3):
    if depth == 0 or random.random() < 0.3:
        return str(random.choice(random.choice([names, names, NUMBERS, NUMBERS[:8], ["inf", "true", "'a'"]])))
    a, b, c = (expression(random, names, depth - 1) for _ in range(3))
    function, binary = random.choice(FUNCTIONS), f"({a} {random.choice(OPERATORS)} {b})"
    return random.choice(
        [binary, binary, binary, f"{function}({a})", f"{function}({a}, {b})", f"({a} if {b} else {c})"]
    )


def places(tree):
    """Each container in the tree, with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def mutate(random, tree, others):
    if not (every := list(places(tree))):
        return
    holder, key = random.choice(every)
    names = [name for part, name in every if isinstance(name, str) and name not in KEYS] or ["x"]
    foreign = list(places(random.choice(others)))
    alike = [(part, name) for part, name in (*every, *foreign) if name == key]
    values = [
        lambda: random.choice(NUMBERS),
        lambda: random.choice(NUMBERS[:8]),
        lambda: random.choice([*WORDS, None, True, False, [], {}, [[]], {"text": "a"}]),
        lambda: random.choice(names),
        lambda: random.choice(list(OPS)),
        lambda: expression(random, names, random.randint(1, 2)),
        lambda: [holder[key]] * random.randint(1, 3),
        *(lambda pool=pool: _copy_of(*random.choice(pool)) for pool in (every, foreign, alike, alike)),
    ]
    value, action = random.choice(values)(), random.random()
    if action < 0.1:
        del holder[key]
    elif action > 0.3:
        holder[key] = value
    elif isinstance(holder, list):
        holder.insert(key, value if action < 0.2 else _copy_of(holder, key))
    else:
        own = list(OPS[holder["op"]].model_fields) if str(holder.get("op")) in OPS else []
        holder[random.choice(random.choice([KEYS, names, own or KEYS]))] = value


def _copy_of(holder, key):
    return copy.deepcopy(holder[key])
