"""Other people's architectures, on whichever back end Keras has, each with random data.

They come from `keras.applications`, KerasHub and Keras's tutorials. A classifier gives logits.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import keras
import keras_hub
import numpy as np
from keras import applications, layers

_WORDS, _STEPS, _CLASSES = 2000, 48, 10


def _stack(shape: tuple[int, ...], *stack: Any, dtype: str = "float32") -> keras.Model:
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


def _text(width: int, *stack: Any) -> keras.Model:
    embedding = layers.Embedding(_WORDS, width)
    return _stack((_STEPS,), embedding, *stack, layers.Dense(_CLASSES), dtype="int32")


def _images(backbone: Any) -> keras.Model:
    return _stack((32, 32, 3), backbone, layers.GlobalAveragePooling2D(), layers.Dense(_CLASSES))


def _application(make: Any, **options: Any) -> keras.Model:
    return _images(make(include_top=False, weights=None, input_shape=(32, 32, 3), **options))


def mlp() -> keras.Model:
    hidden = [layers.Dense(512, "relu"), layers.Dropout(0.2), layers.Dense(512, "relu")]
    return _stack((784,), *hidden, layers.Dense(_CLASSES))


def convnet() -> keras.Model:
    stack = []
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return _stack((28, 28, 1), *stack, layers.Flatten(), layers.Dense(_CLASSES))


def autoencoder() -> keras.Model:
    same = {"activation": "relu", "padding": "same"}
    down = [each for _ in "12" for each in (layers.Conv2D(32, 3, **same), layers.MaxPooling2D())]
    up = [layers.Conv2DTranspose(32, 3, strides=2, **same) for _ in "12"]
    return _stack((28, 28, 1), *down, *up, layers.Conv2D(1, 3, padding="same"))


def text_convnet() -> keras.Model:
    stack = [layers.Conv1D(128, 5, strides=2, activation="relu") for _ in "12"]
    return _text(128, *stack, layers.GlobalMaxPooling1D(), layers.Dense(128, "relu"))


def gru() -> keras.Model:
    return _text(32, layers.Bidirectional(layers.GRU(32)))


def lstm() -> keras.Model:
    first = layers.Bidirectional(layers.LSTM(64, return_sequences=True))
    return _text(64, first, layers.Bidirectional(layers.LSTM(64)))


def transformer() -> keras.Model:
    tokens = keras.Input((_STEPS,), dtype="int32")
    h = layers.Embedding(_WORDS, 64)(tokens)
    for _ in "12":
        h = layers.LayerNormalization()(h + layers.MultiHeadAttention(4, 16)(h, h))
        h = layers.LayerNormalization()(h + layers.Dense(64)(layers.Dense(128, "gelu")(h)))
    return keras.Model(tokens, layers.Dense(_CLASSES)(layers.GlobalAveragePooling1D()(h)))


def resnet() -> keras.Model:
    sizes = {"stackwise_num_filters": [64, 64, 128], "stackwise_num_blocks": [1, 1, 1]}
    backbone = keras_hub.models.ResNetBackbone(
        [64], [7], **sizes, stackwise_num_strides=[1, 2, 2], block_type="basic_block"
    )
    return _images(backbone)


def _language(kind: Any) -> keras.Model:
    backbone = kind(_WORDS, 2, 2, 64, 256, max_sequence_length=_STEPS)
    tokens = keras.Input((_STEPS,), dtype="int32")
    given = {"token_ids": tokens, "padding_mask": keras.ops.cast(tokens > 0, "int32")}
    given["segment_ids"] = keras.ops.zeros_like(tokens)
    h = backbone({name: given[name] for name in backbone.input})
    h = h["pooled_output"] if isinstance(h, dict) else layers.GlobalAveragePooling1D()(h)
    return keras.Model(tokens, layers.Dense(_CLASSES)(h))


def vit() -> keras.Model:
    backbone = keras_hub.models.ViTBackbone((32, 32, 3), 4, 2, 4, 64, 128)
    return _stack((32, 32, 3), backbone, layers.GlobalAveragePooling1D(), layers.Dense(_CLASSES))


def densenet() -> keras.Model:
    return _images(keras_hub.models.DenseNetBackbone([2, 2, 2], growth_rate=16))


class Architecture(NamedTuple):
    build: Callable[[], keras.Model]
    # Of the large case. The small one has an eighth of them.
    rows: int
    # No rule was written with this model in view.
    is_held_out: bool = False


ARCHITECTURES = {
    "mlp": Architecture(mlp, 2048),
    "convnet": Architecture(convnet, 256),
    "text_convnet": Architecture(text_convnet, 256),
    "resnet": Architecture(resnet, 256),
    "mobilenet": Architecture(lambda: _application(applications.MobileNetV2, alpha=0.35), 128),
    "transformer": Architecture(transformer, 128),
    "bert": Architecture(lambda: _language(keras_hub.models.BertBackbone), 128),
    "gru": Architecture(gru, 128),
    "lstm": Architecture(lstm, 128),
    "autoencoder": Architecture(autoencoder, 64, is_held_out=True),
    "densenet": Architecture(densenet, 128, is_held_out=True),
    "gpt2": Architecture(lambda: _language(keras_hub.models.GPT2Backbone), 128, is_held_out=True),
    "vit": Architecture(vit, 128, is_held_out=True),
}


def compiled(name: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = ARCHITECTURES[name].build()
    losses, is_classifier = keras.losses, _is_classifier(model)
    kind = losses.SparseCategoricalCrossentropy if is_classifier else losses.BinaryCrossentropy
    model.compile(loss=kind(from_logits=True))
    return model


def data_for(model: keras.Model, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """It also sets batch norm's statistics, without which a deep model's signal would vanish."""
    random, (given,) = np.random.RandomState(0), model.inputs
    shape = (rows, *given.shape[1:])
    is_text = given.dtype == "int32"
    x = np.int32(random.randint(_WORDS, size=shape)) if is_text else np.float32(random.rand(*shape))
    norms = [each for each in model._flatten_layers() if hasattr(each, "moving_mean")]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(x, training=True)
    return x, np.int32(random.randint(_CLASSES, size=rows)) if _is_classifier(model) else x


def _is_classifier(model: keras.Model) -> bool:
    return len(model.outputs[0].shape) == 2
