"""Names that a generated program could trip over."""

KEYWORDS = ["class", "lambda", "None", "def", "in", "import", "return", "True", "on", "null", "inf"]
FOREIGN = ["层", "权重", "é", "e\u0301", "ﬁ", "fi", "μ", "µ", "Ω", "x²", "٣", "🙂"]
ALIKE = [
    *("a_b", "a.b", "a-b", "a b", "a/b", "a:b", "a__b", "A_B", "a_b_", "a_b_2", "_a_b", "a_b:0", "a.b.0", "a_b_1"),
    *("1", "0", "_1", "t1", "_", "__", ".", "a", "a.next", "a.nhwc", "a_next", "a.cast", "a.0", "__a", "__a__"),
]
PUNCTUATED = ['say "a"', "it's", "back\\slash", "{a}", "%s", "a,b", "#a", "^a", "a[0]", "=1+1", "../a", " a"]
IN_USE = [
    *("self", "torch", "nn", "F", "np", "tf", "onnx", "relay", "kernels", "ops", "math", "m", "g", "b", "scope"),
    *("forward", "training", "weight", "weights", "state", "inputs", "outputs", "model", "Model", "main", "load"),
    *("prefix", "float", "int", "range", "max", "min", "len", "list", "index", "name", "type", "to", "keys", "items"),
    *("constants", "device", "dtype", "shape", "graph", "super", "gather", "attend", "done", "Const", "prepare"),
]
TRICKY = [KEYWORDS, FOREIGN, ALIKE, ALIKE, PUNCTUATED, IN_USE, IN_USE]
DIMS = ["长度", "torch", "self", "m", "np", "tf", "scope", "inputs", "range", "_", "N", "float", "batch", "sizes", "g"]
"""A dim stands in expressions, so it is an identifier and no keyword."""
