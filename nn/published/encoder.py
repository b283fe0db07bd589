"""What BERT and its descendants share: embeddings, blocks that end in a norm, and heads."""

import dataclasses
from typing import Self

from axonal.codecs.text import TYPES
from axonal.nn.graph.composite import Block
from axonal.nn.layer import Layer
from axonal.nn.layers.arithmetic import Add
from axonal.nn.layers.dropout import Dropout
from axonal.nn.layers.linear import Bias, Dense, Embedding, TiedProjection
from axonal.nn.layers.normalization import LayerNorm
from axonal.nn.layers.positions import LearnedPositions
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.node import Input, Node
from axonal.nn.published.family import (
    Architectures,
    FamilyRequest,
    Names,
    ids_input,
    numbered_block,
    with_dropout,
    without_padding,
)

EMBEDDINGS: Names = {
    "embeddings.word_embeddings": "embedding",
    "embeddings.token_type_embeddings": "type_embedding",
    "embeddings.position_embeddings": "positions",
    "embeddings.LayerNorm": "embedding_norm",
    "embeddings.position_ids": (),
}
MLP = {"intermediate.dense": "mlp_in", "output.dense": "mlp_out", "output.LayerNorm": "mlp_norm"}
BLOCK = {
    "attention.self": "attention",
    "attention.output.dense": "attention.output",
    "attention.output.LayerNorm": "attention_norm",
    **MLP,
}


def tasks(prefix: str) -> Architectures:
    """The task of each of a family's classes."""
    return {
        f"{prefix}Model": "states",
        f"{prefix}ForMaskedLM": "masked_ids",
        f"{prefix}ForSequenceClassification": "classification",
        f"{prefix}ForTokenClassification": "tagging",
    }


@dataclasses.dataclass(frozen=True)
class Encoder:
    """The settings of an encoder.

    Attributes:
        block: The layer of which it has `depth` copies.
        dropout: The rate on the embeddings.
        padding_id: That of a configuration which names none.
        types: The number of token types, or 0 for a family that has none.
    """

    request: FamilyRequest
    embedding: Embedding
    positions: LearnedPositions
    block: TransformerBlock
    depth: int
    dropout: float
    padding_id: int = 0
    types: int = 0

    @classmethod
    def like_bert(cls, request: FamilyRequest, *, types: int, padding_id: int | None) -> Self:
        """From settings under BERT's names. With a `padding_id`, the positions begin after it."""
        config = request.config
        config.require(position_embedding_type="absolute", tie_word_embeddings=True)
        config.require(is_decoder=False, add_cross_attention=False)
        config.ignore("sbert_ce_default_activation_function sentence_transformers")
        width, rate = config.get("hidden_size", 768), config.get("hidden_dropout_prob", 0.1)
        offset = 0 if padding_id is None else padding_id + 1
        longest = config.get("max_position_embeddings", 512) - offset
        block = TransformerBlock(
            config.get("num_attention_heads", 12),
            config.get("intermediate_size", 3072),
            norm_first=False,
            dropout=rate,
            attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
            activation=request.activation("hidden_act", "gelu"),
            epsilon=config.get("layer_norm_eps", 1e-12),
        )
        return cls(
            request,
            Embedding(config.get("vocab_size", 30522), width, name="embedding"),
            LearnedPositions(longest, offset=offset, name="positions"),
            block,
            config.get("num_hidden_layers", 12),
            rate,
            padding_id or 0,
            types,
        )

    @property
    def width(self) -> int:
        return self.embedding.features

    def states(self, relative_positions: Layer | None = None) -> Node:
        """The hidden states. `relative_positions` gives a bias that all blocks share."""
        ids = ids_input()
        x = ids >> self.embedding
        if self.types:
            types = Input(TYPES, (None, "time"), "int32", default=0)
            type_embedding = Embedding(self.types, self.width, name="type_embedding")
            x = Add(name="embedding_sum")(x, types >> type_embedding)
        x = without_padding(self.request, x, ids, self.padding_id) >> self.positions
        x >>= LayerNorm(epsilon=self.block.epsilon, name="embedding_norm")
        x = with_dropout(x, self.dropout, "dropout")
        bias = x >> relative_positions if relative_positions else None
        for number in range(self.depth):
            x = numbered_block(self.block, number)(x, bias=bias)
        return x

    def masked_lm_head(self, x: Node, activation: Layer) -> Node:
        """The logits of each position's id."""
        x = x >> Dense(self.width, name="transform") >> activation
        x >>= LayerNorm(epsilon=self.block.epsilon, name="transform_norm")
        return x >> TiedProjection(self.embedding) >> Bias(name="output_bias")

    def two_layer_head(self, activation: Layer, rate: float) -> Layer:
        """A classifier whose layers are `head/hidden` and `head/output`."""
        dropout = [Dropout(rate, name="dropout")] if rate else []
        output = Dense(self.request.outputs(), name="output")
        return Block(Dense(self.width, name="hidden"), activation, *dropout, output, name="head")
