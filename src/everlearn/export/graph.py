"""A model's whole graph, from an image's bytes to its answers."""

import numpy as np
import onnx

from everlearn.core.loaded_model import LoadedModel
from everlearn.encoders.builder import Graph, Value
from everlearn.encoders.encoder import OnnxEncoder
from everlearn.model.export_metadata import FEATURES, INPUT
from everlearn.results import Answers
from everlearn.stats.head import StatisticsHead

BATCH = "batch"


def whole_graph(loaded: LoadedModel, opset: int, *, int8: bool) -> onnx.ModelProto:
    """The encoder and the head in one graph. Whichever of them runs on torch is traced."""
    graph = Graph(opset)
    classifier = loaded.method.classifier
    head = classifier.head
    backbone = loaded.backbone

    if isinstance(classifier.encoder, OnnxEncoder):
        images = graph.input(INPUT, np.uint8, [BATCH, backbone.image_size, backbone.image_size, 3])
        tokens = classifier.encoder.exported(images, int8=int8)
        answers: list[Value] = []
    else:
        from everlearn.export.tracing import trace  # which imports torch

        tokens, *answers = trace(graph, classifier, int8=int8)

    if isinstance(head, StatisticsHead):
        features = head.read(tokens)
        feature_count = head.count
        answers = list(_statistics_answers(head, tokens, features))
    else:  # the head was traced with the encoder, and reads the class token
        features = tokens[:, :1].reshape(0, backbone.width)
        feature_count = backbone.width

    _declare_answers(graph, Answers(*answers), len(loaded.classes))
    graph.output(FEATURES, features, np.float32, [BATCH, feature_count])
    return graph.model


def _declare_answers(graph: Graph, answers: Answers, class_count: int) -> None:
    per_image = [BATCH]
    per_class: list[int | str] = [BATCH, class_count]
    graph.output("label", answers.label, np.int64, per_image)
    graph.output("scores", answers.scores, np.float32, per_class)
    graph.output("similarity", answers.similarity, np.float32, per_image)
    graph.output("unknown", answers.unknown, np.bool_, per_image)
    graph.output("logits", answers.logits, np.float32, per_class)
    graph.output("unlike", answers.unlike, np.bool_, per_class)


def _statistics_answers(head: StatisticsHead, tokens: Value, features: Value) -> Answers:
    """What `StatisticsHead.answer` works out, as nodes of the graph."""
    scores = head.with_places(head.scorer(features), head.design.places_in(tokens))
    logits = scores.logits * head.score_factor
    best = logits.op("ArgMax", axis=1, keepdims=1)
    similarities = head.similarities(scores)
    similarity = similarities.op("GatherElements", best, axis=1).reshape(-1)
    return Answers(
        label=best.reshape(-1),
        scores=logits.op("Softmax", axis=1),
        similarity=similarity,
        unknown=similarity.op("Less", head.threshold),
        logits=logits,
        unlike=similarities.op("Less", head.threshold),
    )
