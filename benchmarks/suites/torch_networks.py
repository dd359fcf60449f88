"""bert, mlp and cnn in PyTorch, for one of two processes under `DistributedDataParallel`."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from benchmarks import frameworks
from benchmarks.suite import Tick, Trainer
from benchmarks.suites.workloads import CLASSES, WORKLOADS, Workload


class Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(30_522, 128)
        self.blocks = nn.Sequential(*(Block() for _ in range(2)))
        self.head = nn.Linear(128, CLASSES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.table(ids)).mean(1))


class Block(nn.Module):
    """`nn.TransformerEncoderLayer` has one more dropout than the workload, on its widest tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(128, 2, dropout=0.1, batch_first=True)
        self.widen = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
        self.first, self.second = (nn.LayerNorm(128, 1e-3) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x + functional.dropout(self.attention(x, x, x, need_weights=False)[0], 0.1))
        return self.second(x + functional.dropout(self.widen(x), 0.1))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dense, self.norm = nn.Linear(64, 64), nn.LayerNorm(64, 1e-3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x + functional.gelu(self.dense(x)))


def mlp() -> nn.Module:
    return nn.Sequential(*(Residual() for _ in range(12)), nn.Linear(64, CLASSES))


def cnn() -> nn.Module:
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after, 1e-3, 0.01)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * 4 * 64, CLASSES))
    return model.to(memory_format=torch.channels_last)


def trainer(contender: str, workload: Workload) -> Trainer:
    rank, count = frameworks.start_torch()
    name = next(name for name, known in WORKLOADS.items() if known is workload)
    network = {"bert": Bert, "mlp": mlp, "cnn": cnn}[name]()
    for weight in (weight for weight in network.parameters() if weight.ndim > 1):
        nn.init.uniform_(weight, -0.1, 0.1)
    model = frameworks.data_parallel(network, contender)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-7, fused=True)
    x, y = map(torch.from_numpy, workload.data())
    x = x.permute(0, 3, 1, 2) if name == "cnn" else x
    own, share = slice(rank, None, count), workload.batch // count
    batches = list(zip(x.split(share)[own], y.long().split(share)[own], strict=True))

    def train(calls: int, tick: Tick) -> None:
        losses = (functional.cross_entropy(model(x), y) for x, y in itertools.cycle(batches))
        frameworks.torch_loop(optimizer, losses, tick)

    return Trainer(train, workload.steps, warm_up=workload.steps)
