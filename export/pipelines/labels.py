"""A classifier's labels, and the scores that transformers' pipelines make of its logits."""

from typing import Any, NamedTuple

from torch import Tensor


class Scores(NamedTuple):
    """In the order of `delegate.pipelines.labels.FUNCTIONS`."""

    logits: Tensor
    sigmoid: Tensor
    softmax: Tensor


def scores_of(logits: Tensor) -> Scores:
    return Scores(logits, logits.sigmoid(), logits.softmax(-1))


def labels_of(config: Any) -> list[str]:
    return [
        config.id2label.get(index, f"LABEL_{index}") for index in range(max(config.id2label) + 1)
    ]


def classifier_settings(config: Any) -> dict[str, Any]:
    is_each_alone = config.problem_type == "multi_label_classification" or config.num_labels == 1
    function = "sigmoid" if is_each_alone else "softmax"
    is_regression = config.problem_type == "regression"
    return {"labels": labels_of(config), "function": "none" if is_regression else function}
