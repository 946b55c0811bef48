"""A model's whole graph, from an image's bytes to its answers."""

import numpy as np
import onnx

from everlearn.encoders.builder import Graph, Value
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.encoders.graph import ViTGraph
from everlearn.loaded import LoadedModel
from everlearn.results import Answers
from everlearn.stats.calibration import FACTORS
from everlearn.stats.head import StatisticsHead, read_features
from everlearn.store.export_metadata import INPUT

BATCH = "batch"


def whole_graph(loaded: LoadedModel, opset: int, *, int8: bool) -> onnx.ModelProto:
    """A frozen encoder is written as it is for running. One in torch is traced."""
    graph, classifier, shape = Graph(opset), loaded.method.classifier, loaded.backbone.shape
    encoder, head = classifier.encoder, classifier.head
    if isinstance(encoder, OnnxEncoder):
        images = graph.input(INPUT, np.uint8, [BATCH, shape.size, shape.size, 3])
        blocks, length, width = encoder.prefixes.shape
        halves = encoder.prefixes.reshape(blocks, 2, length // 2, width)
        vit = ViTGraph(graph, loaded.backbone.weights, int8=int8)
        outputs = [vit(images, graph.constant(halves) if length else None, blocks).tokens]
    else:
        from everlearn.export.tracing import trace  # which imports torch

        outputs = trace(graph, classifier, int8=int8)
    if isinstance(head, StatisticsHead):
        answers = _statistics(head, outputs[0], width=shape.width * (1 + len(shape.pooled_after)))
    else:
        answers = Answers(*outputs)
    types = Answers(label=np.int64, scores=np.float32, similarity=np.float32, unknown=np.bool_)
    for name, value, dtype in zip(Answers._fields, answers, types, strict=True):
        graph.output(
            name, value, dtype, [BATCH, len(loaded.classes)] if name == "scores" else [BATCH]
        )
    return graph.model


def _statistics(head: StatisticsHead, tokens: Value, *, width: int) -> Answers:
    logits, cosines = head.scorer(
        read_features(tokens, head.lengths, width=width, count=head.count)
    )
    best = logits.op("ArgMax", axis=1, keepdims=1)
    similarity = cosines.op("GatherElements", best, axis=1).reshape(-1)
    return Answers(
        label=best.reshape(-1),
        scores=(logits * FACTORS[head.calibration.best_factor()]).op("Softmax", axis=1),
        similarity=similarity,
        unknown=similarity.op("Less", head.calibration.threshold()),
    )
