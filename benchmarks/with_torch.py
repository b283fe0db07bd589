"""The workloads in PyTorch."""

import contextlib

import torch
import workloads as w
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


def forecast():
    return nn.Sequential(nn.Flatten(), nn.Linear(90, 128), nn.ReLU(True), nn.Linear(128, 1))


def mlp():
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(True), nn.Linear(256, 128), nn.ReLU(True), nn.Linear(128, 10)
    )


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(5 * 5 * 64, 10)),
    )


class LastState(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[1][0][-1]


def initialised(cell):
    for name, value in cell.named_parameters():
        if name.startswith("weight"):
            (nn.init.xavier_uniform_ if "_ih" in name else nn.init.orthogonal_)(value)
        elif "_ih" in name:
            nn.init.zeros_(value).data.chunk(4)[1].fill_(1)
        else:
            nn.init.zeros_(value).requires_grad_(False)  # The others have one bias, not two.
    return cell


def lstm():
    return nn.Sequential(initialised(LastState(3, 64, batch_first=True)), nn.Linear(64, 1))


def lstm2(features, units):
    cell = initialised(LastState(features, units, 2, batch_first=True))
    return nn.Sequential(cell, nn.Linear(units, 1))


def conv(before, after, size, stride=1, groups=1):
    layer = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.shortcut = conv(before, after, 1, stride) if stride > 1 else nn.Identity()
        self.branch = nn.Sequential(
            conv(before, after, 3, stride), nn.ReLU(True), conv(after, after, 3)
        )

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu_()


def stem(width):
    return conv(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)


def head(channels, classes=10):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def resnet():
    blocks = (Residual(*block) for block in w.RESIDUAL_BLOCKS)
    return nn.Sequential(conv(3, 16, 3), nn.ReLU(True), *blocks, *head(64))


def resnet18():
    return nn.Sequential(*stem(64), *(Residual(*block) for block in w.RESNET18_BLOCKS), *head(512))


def mobilenet():
    layers = [conv(3, 16, 3, 2), nn.ReLU(True)]
    for before, after, stride in w.MOBILENET_BLOCKS:
        layers += conv(before, before, 3, stride, groups=before), nn.ReLU(True)
        layers += conv(before, after, 1), nn.ReLU(True)
    return nn.Sequential(*layers, *head(512))


class Bottleneck(Residual):
    def __init__(self, before, inner, stride):
        nn.Module.__init__(self)
        self.shortcut = nn.Identity() if before == 4 * inner else conv(before, 4 * inner, 1, stride)
        self.branch = nn.Sequential(
            *(conv(before, inner, 1), nn.ReLU(True), conv(inner, inner, 3, stride), nn.ReLU(True)),
            conv(inner, 4 * inner, 1),
        )


def resnet50(width, stages):
    blocks = w.bottlenecks(width, stages)
    return nn.Sequential(
        *stem(width), *(Bottleneck(*block) for block in blocks), *head(4 * blocks[-1][1], 1000)
    )


class Tokens(nn.Module):
    def __init__(self, vocabulary=w.VOCABULARY, tokens=w.TOKENS, width=w.WIDTH):
        super().__init__()
        limits = -w.EMBEDDING_LIMIT, w.EMBEDDING_LIMIT
        self.table = nn.Parameter(torch.empty(vocabulary, width).uniform_(*limits))
        self.positions = nn.Parameter(torch.empty(tokens, width).uniform_(*limits))

    def forward(self, ids):
        return functional.embedding(ids, self.table) + self.positions


class Block(nn.Module):
    def __init__(self, width=w.WIDTH, heads=w.HEADS, hidden=w.HIDDEN):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer():
    logits = nn.Linear(w.WIDTH, w.VOCABULARY)
    return nn.Sequential(Tokens(), Block(), Block(), nn.LayerNorm(w.WIDTH), logits)


class Tied(nn.Sequential):
    def forward(self, ids):
        return functional.linear(super().forward(ids), self[0].table)


def gpt2(vocabulary, width, heads, layers, tokens):
    blocks = (Block(width, heads, 4 * width) for _ in range(layers))
    return Tied(Tokens(vocabulary, tokens, width), *blocks, nn.LayerNorm(width))


def gpu_memory():
    return torch.cuda.max_memory_allocated()


def build(workload):
    torch.manual_seed(0)
    model = globals()[workload.model](**workload.sizes)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            for kernel in module.weight.data.chunk(3 if name.endswith("qkv") else 1):
                nn.init.xavier_uniform_(kernel)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model


def count_parameters(model):
    return sum(p.numel() for p in model.parameters() if p.requires_grad)


def fit(model, workload, x, y, epochs, epoch_end, *, best=False, compiled=False):
    """The defaults are a DataLoader, plain Adam and a metric. The best has none of the three."""
    regression = workload.task == "regression"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x, y = model.to(device), torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)
    # Its float32 convolutions and LSTMs would otherwise be TF32.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    y = y if regression else y.long()
    if workload.convolutional:
        layout = torch.channels_last if best else torch.contiguous_format
        x = x.permute(0, 3, 1, 2).clone(memory_format=layout)
        model = model.to(memory_format=layout)
    if workload.model == "lstm2" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        torch.backends.mkldnn.enabled = False  # Its LSTM fails in bfloat16 on such a processor.
    torch.set_flush_denormal(best)  # XLA always does.
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trainable, workload.rate, eps=w.ADAM_EPSILON, fused=best or None)
    loader = DataLoader(TensorDataset(x, y), workload.batch, shuffle=True)

    def slices():
        for rows in torch.randperm(len(x), device=device).split(workload.batch):
            # Indexing, unlike index_select, keeps channels last, but it is slower.
            yield x[rows] if workload.convolutional else x.index_select(0, rows), y[rows]

    def forward(inputs, target):
        with torch.autocast(device, torch.bfloat16) if workload.sizes else contextlib.nullcontext():
            output = model(inputs).float()
        if regression:
            loss = functional.mse_loss(output, target)
        else:
            loss = functional.cross_entropy(output.flatten(0, -2), target.flatten())
        return loss, None if best else output

    if compiled:
        forward = torch.compile(forward, mode="reduce-overhead" if device == "cuda" else None)
    for _ in range(epochs):
        total = metric = 0.0
        for inputs, target in slices() if best else loader:
            optimizer.zero_grad()
            loss, output = forward(inputs, target)
            loss.backward()
            optimizer.step()
            total += loss.detach() if device == "cuda" else loss.item()  # A GPU must not wait.
            if not best:
                output = output.detach()
                error = (output - target).abs() if regression else output.argmax(-1) == target
                metric += error.float().mean().item()
        if not best:
            print(f"loss {total / workload.steps:.4f}  metric {metric / workload.steps:.4f}")
        epoch_end(float(total) / workload.steps)


def predictor(model, workload, x, *, best=False, compiled=False):
    """A function that predicts these rows, from NumPy to NumPy, with the settings of `fit`."""
    forward = torch.compile(model.eval()) if compiled else model.eval()

    @torch.inference_mode()
    def predict():
        inputs = torch.from_numpy(x)
        if workload.convolutional:
            # The data has its channels last already, so at its best PyTorch copies nothing.
            inputs = inputs.permute(0, 3, 1, 2)
            inputs = inputs if best else inputs.contiguous()
        return forward(inputs).numpy()

    return predict
