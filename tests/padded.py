"""Small text models, and padded batches for them."""

import keras
import numpy as np
from keras import layers, ops

WORDS, LENGTH, WIDTH, CLASSES = 30, 20, 8, 3
# Batches of 6, 6 and 5 rows. One row is full, and the others fit pieces of 10 or of 5.
LENGTHS = np.array([3, 9, 2, 20, 4, 5, 7, 2, 3, 3, 10, 4, 2, 8, 5, 4, 3])
MASK = (np.arange(LENGTH) < LENGTHS[:, None]).astype("int32")
_generator = np.random.default_rng(0)
IDS = _generator.integers(1, WORDS, MASK.shape, "int32") * MASK
TAGS = _generator.integers(0, CLASSES, MASK.shape, "int32")  # Also in the padding.
LABELS = TAGS[:, 0]
ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Positions(layers.Layer):
    def build(self, shape):
        self.supports_masking = True
        self.table = self.add_weight(shape[1:], "random_normal")

    def call(self, x):
        return x + self.table


def block(x, dropout=0.0, **attention):
    normal = layers.LayerNormalization(epsilon=0.1)(x)  # Attention takes the mask off its query.
    x = layers.Add()(
        [x, layers.MultiHeadAttention(2, 4, dropout=dropout)(normal, normal, **attention)]
    )
    return layers.Dropout(dropout)(layers.Dense(WIDTH, "tanh")(x))


def with_mask_zero(head=layers.GlobalAveragePooling1D, dropout=0.0, blocks=1):
    """Returns a transformer whose mask is that of Keras."""
    ids = keras.Input((LENGTH,), dtype="int32")
    x = Positions()(layers.Embedding(WORDS, WIDTH, mask_zero=True)(ids))
    for _ in range(blocks):
        x = block(x, dropout)
    return keras.Model(ids, layers.Dense(CLASSES, dtype="float32")(head()(x)))


def with_own_mask(head, **attention):
    """Returns a transformer that masks its keys, and ends in `head(states, mask)`."""
    ids, mask = (keras.Input((LENGTH,), dtype="int32") for _ in range(2))
    x = Positions()(layers.Embedding(WORDS, WIDTH)(ids))
    x = block(x, attention_mask=mask[:, None], **attention)
    flags = ops.cast(mask, "float32")[..., None]
    return keras.Model((ids, mask), layers.Dense(CLASSES)(head(x, flags)))


def masked_mean(x, flags):
    return ops.sum(x * flags, 1) / ops.maximum(ops.sum(flags, 1), 1)


def causal():
    """Returns a language model that has no padding mask."""
    ids = keras.Input((LENGTH,), dtype="int32")
    x = block(Positions()(layers.Embedding(WORDS, WIDTH)(ids)), use_causal_mask=True)
    return keras.Model(ids, layers.Dense(CLASSES)(x))


def of_keras_hub(name, dropout=0.0):
    """Returns a task of one layer, with its default loss and metrics."""
    from keras_hub import models

    common = {"vocabulary_size": WORDS, "num_layers": 1, "hidden_dim": WIDTH, "dropout": dropout}
    common |= {"intermediate_dim": 12}
    encoder = common | {"num_heads": 2, "max_sequence_length": LENGTH}
    decoder = common | {"num_query_heads": 2, "num_key_value_heads": 1}
    if name == "T5":
        backbone = models.T5Backbone(**common, num_heads=2)
        states = backbone.output["decoder_sequence_output"]
        return keras.Model(backbone.input, backbone.token_embedding(states, reverse=True))
    task = getattr(models, name)
    experts = {"num_experts": 2, "top_k": 1}
    sizes = {
        "DebertaV3": encoder | {"bucket_size": 4},
        "FNet": common | {"max_sequence_length": LENGTH},
        "Gemma": decoder | {"head_dim": 4, "use_sliding_window_attention": True},
        "Llama": decoder,
        "Mistral": decoder | {"sliding_window": 3},
        "Mixtral": decoder | experts,
        "Phi3": decoder
        | {"max_sequence_length": 4 * LENGTH, "pretraining_sequence_length": LENGTH - 8}
        | {"rope_scaling_type": "su", "rope_scaling_short_factor": [1.0, 1.0]}
        | {"rope_scaling_long_factor": [3.0, 5.0]},
        "Qwen": decoder,
        "QwenMoe": decoder
        | experts
        | {"moe_intermediate_dim": 4, "shared_expert_intermediate_dim": 4},
    }.get(task.backbone_cls.__name__.removesuffix("Backbone"), encoder)
    classes = {"num_classes": CLASSES, "dropout": dropout} if "Classifier" in name else {}
    return task(task.backbone_cls(**sizes), preprocessor=None, **classes)


def data_for(model, name):
    """Returns the arguments of `fit`. A decoder's rows are shorter than its encoder's."""
    short = MASK * (np.arange(LENGTH) < 4)
    is_picked = np.arange(4) < np.minimum(LENGTHS, 3)[:, None]
    known = {"token_ids": IDS, "padding_mask": MASK, "segment_ids": 0 * IDS}
    known |= {"encoder_token_ids": IDS, "encoder_padding_mask": MASK}
    known |= {"decoder_token_ids": IDS * short, "decoder_padding_mask": short}
    known |= {"mask_positions": (is_picked * IDS[:, :4] % LENGTHS[:, None]).astype("int32")}
    known["mask_positions"][2, 0] = 8  # Beyond the row's last token.
    x = {key: known[key] for key in model.input}
    if "Classifier" in name:
        return {"x": x, "y": LABELS}
    if "Masked" in name:
        return {"x": x, "y": TAGS[:, :4], "sample_weight": is_picked.astype("float32")}
    weights = short if "decoder_token_ids" in x else MASK
    return {"x": x, "y": TAGS, "sample_weight": weights.astype("float32")}
