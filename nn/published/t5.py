"""T5 and Flan-T5: an encoder and a decoder, with biases for relative positions."""

import dataclasses

from axonal.codecs.text import DECODER
from axonal.nn.graph.composite import Composite
from axonal.nn.layers.arithmetic import Arithmetic
from axonal.nn.layers.linear import Dense, Embedding, TiedProjection
from axonal.nn.layers.normalization import RMSNorm
from axonal.nn.layers.positions import RelativePositionBias
from axonal.nn.layers.transformer import TransformerBlock
from axonal.nn.node import Node
from axonal.nn.published.family import (
    Architectures,
    Blueprint,
    FamilyRequest,
    Names,
    ids_input,
    in_blocks,
    numbered_block,
    with_dropout,
    without_padding,
)

_TASKS: Architectures = {"T5ForConditionalGeneration": "generation", "T5EncoderModel": "states"}
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "o": "output"}
_MLP = {"wi": "mlp_in", "wo": "mlp_out"}
_GATED_MLP = {"wi_0": "mlp_gate", "wi_1": "mlp_in", "wo": "mlp_out"}
# Each kind of perceptron: whether it is gated, and its activation.
_FEED_FORWARD = {
    "relu": (False, "relu"),
    "gated-gelu": (True, "gelu_new"),
    "gated-silu": (True, "silu"),
}


def build(request: FamilyRequest) -> Blueprint:
    config = request.config
    task = request.task(_TASKS)
    config.require(is_decoder=False)
    config.ignore("is_encoder_decoder decoder_start_token_id n_positions initializer_factor")
    config.ignore("classifier_dropout")
    width, depth = config.get("d_model", 512), config.get("num_layers", 6)
    decoder_depth = config.get("num_decoder_layers", depth)
    # Newer files always claim to be tied, and say by another setting whether they are.
    tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
    embedding = Embedding(config.get("vocab_size", 32128), width, name="embedding")
    block = _block(request)
    bias = RelativePositionBias(
        block.heads,
        config.get("relative_attention_num_buckets", 32),
        config.get("relative_attention_max_distance", 128),
    )
    ids = ids_input()
    x = without_padding(request, ids >> embedding, ids, 0)
    x >>= _Stack(block, bias, depth, name="encoder")
    mlp = _GATED_MLP if block.gated else _MLP
    names = {"shared": "embedding", r"\w+.embed_tokens": (), **_names("encoder", mlp)}
    if task == "states":
        return Blueprint(x, {**names, "decoder|lm_head": ()}, task, _TASKS)
    block, bias = dataclasses.replace(block, causal=True), dataclasses.replace(bias, causal=True)
    x = _Stack(block, bias, decoder_depth, name="decoder")(ids_input(DECODER) >> embedding, x)
    if tied:
        x = x >> Arithmetic("*", width**-0.5, name="output_scale") >> TiedProjection(embedding)
    elif request.has_tensor("lm_head"):
        x >>= Dense(embedding.vocabulary, use_bias=False, name="head")
    else:
        x >>= TiedProjection(embedding)
    return Blueprint(x, {**names, **_names("decoder", mlp), "lm_head": "head"}, task, _TASKS)


def _block(request: FamilyRequest) -> TransformerBlock:
    config = request.config
    gated, activation = config.choice("feed_forward_proj", "relu", _FEED_FORWARD)
    config.require(is_gated_act=gated)
    rate = config.get("dropout_rate", 0.1)
    return TransformerBlock(
        config.get("num_heads", 8),
        config.get("d_ff", 2048),
        dropout=rate,
        activation=request.activation("dense_act_fn", activation),
        epsilon=config.get("layer_norm_epsilon", 1e-6),
        norm="rms",
        gated=gated,
        use_bias=False,
        head_size=config.get("d_kv", 64),
        hidden_dropout=rate,
        scaled=False,
    )


class _Stack(Composite):
    """Blocks that share one bias. A decoder's also attend to the encoder's states."""

    block: TransformerBlock
    bias: RelativePositionBias
    depth: int

    def build(self, x: Node, *context: Node) -> Node:
        bias = x >> dataclasses.replace(self.bias, name="relative_positions")
        x = with_dropout(x, self.block.dropout, "dropout")
        for number in range(self.depth):
            x = numbered_block(self.block, number)(x, *context, bias=bias)
        x >>= RMSNorm(epsilon=self.block.epsilon, name="norm")
        return with_dropout(x, self.block.dropout, "output_dropout")


def _names(stack: str, mlp: dict[str, str]) -> Names:
    """The names of the encoder's or the decoder's tensors."""
    attentions = {"SelfAttention": "attention"}
    attentions |= {"EncDecAttention": "cross_attention"} if stack == "decoder" else {}
    block = {}
    for number, (module, layer) in enumerate(attentions.items()):
        block[f"layer.{number}.layer_norm"] = f"{layer}_norm"
        for old, new in _PROJECTIONS.items():
            block[f"layer.{number}.{module}.{old}"] = f"{layer}.{new}"
    last = f"layer.{len(attentions)}"
    block |= {f"{last}.DenseReluDense.{old}": new for old, new in mlp.items()}
    first_bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return {
        **in_blocks(f"{stack}.block", block | {f"{last}.layer_norm": "mlp_norm"}, f"{stack}."),
        first_bias: f"{stack}.relative_positions",
        f"{stack}.block.0.layer.1.EncDecAttention.relative_attention_bias": (),  # Never read.
        f"{stack}.final_layer_norm": f"{stack}.norm",
    }
