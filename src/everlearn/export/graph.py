"""A model's whole graph, from an image's bytes to its answers."""

import numpy as np
import onnx

from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.builder import Graph, Value
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.model.export_metadata import FEATURES, INPUT
from everlearn.results import Answers
from everlearn.stats.calibration import FACTORS
from everlearn.stats.head import StatisticsHead, read_features

BATCH = "batch"


def whole_graph(loaded: LoadedModel, opset: int, *, int8: bool) -> onnx.ModelProto:
    """A frozen encoder is written as it is for running. One in torch is traced."""
    graph, classifier, backbone = Graph(opset), loaded.method.classifier, loaded.backbone
    encoder, head = classifier.encoder, classifier.head
    if isinstance(encoder, OnnxEncoder):
        images = graph.input(INPUT, np.uint8, [BATCH, backbone.image_size, backbone.image_size, 3])
        outputs = [encoder.exported(images, int8=int8)]
    else:
        from everlearn.export.tracing import trace  # which imports torch

        outputs = trace(graph, classifier, int8=int8)
    tokens, *answers = outputs
    if isinstance(head, StatisticsHead):
        width, count = backbone.feature_count, head.count
        features = read_features(tokens, head.lengths, width=width, count=count)
        answers = list(_statistics(head, features))
    else:
        features, count = tokens[:, :1].reshape(0, backbone.width), backbone.width
    one, each = [BATCH], [BATCH, len(loaded.classes)]
    kinds = Answers(
        label=(np.int64, one),
        scores=(np.float32, each),
        similarity=(np.float32, one),
        unknown=(np.bool_, one),
        logits=(np.float32, each),
        unlike=(np.bool_, each),
    )
    for name, value, kind in zip(Answers._fields, answers, kinds, strict=True):
        graph.output(name, value, *kind)
    graph.output(FEATURES, features, np.float32, [BATCH, count])
    return graph.model


def _statistics(head: StatisticsHead, features: Value) -> Answers:
    scores = head.scorer(features)
    logits = scores.logits * FACTORS[head.calibration.best_factor()]
    best, similarities = logits.op("ArgMax", axis=1, keepdims=1), head.similarities(scores)
    similarity = similarities.op("GatherElements", best, axis=1).reshape(-1)
    return Answers(
        label=best.reshape(-1),
        scores=logits.op("Softmax", axis=1),
        similarity=similarity,
        unknown=similarity.op("Less", head.threshold),
        logits=logits,
        unlike=similarities.op("Less", head.threshold),
    )
