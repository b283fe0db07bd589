"""MPNet: RoBERTa with a bias for relative positions, and without token types."""

from axonal.nn.layers.positions import RelativePositionBias
from axonal.nn.published import encoder, roberta
from axonal.nn.published.family import Blueprint, FamilyRequest, Names, in_blocks

_TASKS = encoder.tasks("MPNet")
_BLOCK = encoder.MLP | {
    "attention.attn.q": "attention.query",
    "attention.attn.k": "attention.key",
    "attention.attn.v": "attention.value",
    "attention.attn.o": "attention.output",
    "attention.LayerNorm": "attention_norm",
}
_BODY: Names = {
    **encoder.EMBEDDINGS,
    **in_blocks("encoder.layer", _BLOCK),
    "encoder.relative_attention_bias": "relative_positions",
}


def build(request: FamilyRequest) -> Blueprint:
    task = request.task(_TASKS)
    # transformers computes with these two values, whatever the configuration says.
    request.config.require(pad_token_id=1, relative_attention_num_buckets=32)
    body = encoder.Encoder.like_bert(request, types=0, padding_id=1)
    states = body.states(RelativePositionBias(body.block.heads, name="relative_positions"))
    output, heads = roberta.with_head(body, states, task)
    return Blueprint(output, {**_BODY, **heads}, task, _TASKS, "mpnet.")
