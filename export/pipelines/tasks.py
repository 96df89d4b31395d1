"""The table of tasks. The guess is the first one that fits."""

from delegate.export.pipelines import (
    image_classification,
    object_detection,
    sentence_embedding,
    speech,
    text2text,
    text_classification,
    text_ranking,
)
from delegate.export.pipelines.parts import Task

TASKS: dict[str, Task] = {
    "sentence-embedding": Task(sentence_embedding.fits, sentence_embedding.parts),
    "text-ranking": Task(text_ranking.fits, text_ranking.parts),
    "text-classification": Task(text_classification.fits, text_classification.parts),
    "image-classification": Task(image_classification.fits, image_classification.parts),
    "object-detection": Task(object_detection.fits, object_detection.parts),
    "text2text-generation": Task(text2text.fits, text2text.parts),
    "automatic-speech-recognition": Task(speech.fits, speech.parts),
}
