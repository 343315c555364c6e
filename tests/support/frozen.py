"""Importing a GraphDef, and comparing what comes of it with TensorFlow's own results."""

import numpy as np

import graphc


def import_graph(folder, graph_def, **options):
    (folder / "graph.pb").write_bytes(graph_def.SerializeToString())
    return graphc.import_model(folder / "graph.pb", **options)


def kinds(imported):
    return [node.op.name for node in imported[0].nodes]


def assert_matches(imported, inputs, expected):
    graph, weights = imported
    found = graphc.compile(graph, "torch", weights)(inputs)
    for (name, tensor), wanted in zip(found.items(), expected, strict=True):
        np.testing.assert_allclose(tensor.numpy(), np.asarray(wanted), 1e-5, 2e-5, err_msg=name, strict=True)
