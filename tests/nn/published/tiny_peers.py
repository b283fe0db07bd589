"""Tiny configurations of transformers' models, and batches that both sides take."""

import numpy as np

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"intermediate_size": 24, "vocab_size": 30, "pad_token_id": 0}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 4, "vocab_size": 30, "pad_token_id": 0}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 1}
VIT = SIZES | {"intermediate_size": 24, "image_size": 12, "patch_size": 4}
DINO = SIZES | {"image_size": 12, "patch_size": 4}
ROBERTA = TEXT | {"pad_token_id": 1}
DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24, "vocab_size": 30}
GROUPED = TEXT | {"num_key_value_heads": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
T5 = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 3, "vocab_size": 30}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 7}
T5 |= {"decoder_start_token_id": 0}
FLAN = T5 | {
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "num_decoder_layers": 1,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def randomised(peer):
    """Fresh biases are 0 and scales 1, which would hide a mistaken name."""
    for name, tensor in peer.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(*(0.5, 1.0) if "var" in name or "weight" in name else (-0.3, 0.3))
        elif tensor.is_floating_point() and tensor.ndim < 4:
            tensor.normal_(0, 0.3)
    return peer.eval()


def text(peer, model):
    """A padded batch for each side."""
    import torch

    rng = np.random.default_rng(0)
    mask = np.arange(9) < np.array([[9], [4], [1]])
    # transformers gives the padding id, at most 2 here, no gradient even where it is real.
    ours = {"ids": rng.integers(3, 30, mask.shape) * mask, "mask": mask}
    ours |= {"types": rng.integers(2, size=mask.shape)} if "types" in model.graph.inputs else {}
    names = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
    if "decoder_ids" in model.graph.inputs:
        mask = np.arange(11) < np.array([[2], [11], [5]])
        ours |= {"decoder_ids": rng.integers(30, size=mask.shape), "decoder_mask": mask}
        names |= {"decoder_ids": "decoder_input_ids", "decoder_mask": "decoder_attention_mask"}
    output = peer(**{names[name]: torch.tensor(x).long() for name, x in ours.items()})[0]
    return ours, output, mask[..., None] if output.ndim == 3 else 1


def images(peer, shape, mean=0.0, std=1.0):
    import torch

    x = np.random.default_rng(0).uniform(0, 1 if std == 1 else 255, (2, *shape))
    output = peer(torch.tensor((x - mean) / std).float().permute(0, 3, 1, 2))
    output = output if torch.is_tensor(output) else output[0]
    return x, output.permute(0, 2, 3, 1) if output.ndim == 4 else output, 1
