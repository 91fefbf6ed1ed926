"""One backbone inside the model classes of several frameworks. Studies copy this file."""

import torch
from torch import nn
from torch.nn.functional import linear, normalize

WIDTH = 48


class Backbone(nn.Module):
    def __init__(self, dead_head=False):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(6)
        self.blocks = nn.ModuleList(nn.Conv2d(6, 6, 1) for _ in range(2))
        self.embed = nn.Linear(6 * 36, WIDTH)
        if dead_head:
            self.fc = nn.Linear(WIDTH, 10)

    def features(self, x):
        x = self.bn1(self.conv1(x))
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.embed(x.flatten(1))

    def forward(self, x):
        return self.features(x)


class Plain(Backbone):
    """As a timm model is: one linear head, a sibling of the other layers."""

    def __init__(self, classes=10):
        super().__init__()
        self.fc = nn.Linear(WIDTH, classes)

    def forward(self, x):
        return self.fc(self.features(x))


class Cosine(nn.Module):
    def __init__(self, rows, sigma=True):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, WIDTH))
        self.sigma = nn.Parameter(torch.ones(1)) if sigma else 1

    def forward(self, x):
        return self.sigma * linear(normalize(x), normalize(self.weight))


class SplitCosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = Cosine(1, sigma=False), Cosine(1, sigma=False)
        self.sigma = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.sigma * torch.cat([self.fc1(x), self.fc2(x)], 1)


class ListedCosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([torch.randn(2, WIDTH)])
        self.sigma = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.sigma * linear(normalize(x), normalize(torch.cat(list(self.weights))))


class Mammoth(Backbone):
    def __init__(self, cosine=False):
        super().__init__()
        self.classifier = ListedCosine() if cosine else nn.Linear(WIDTH, 10)

    def forward(self, x):
        return self.classifier(self.features(x))


class PyCIL(nn.Module):
    def __init__(self, task, head="linear"):
        super().__init__()
        self.convnet = Backbone(dead_head=True)
        self.fc = {
            "linear": nn.Linear(WIDTH, 1),
            "cosine": Cosine(1),
            "split": SplitCosine() if task else Cosine(1),
            "unset": None,
        }[head]

    def forward(self, x):
        features = self.convnet(x)
        return {"features": features, "logits": self.fc(features)}


class FACIL(nn.Module):
    def __init__(self, heads=0, cosine=False):
        super().__init__()
        self.model = Backbone()
        self.heads = nn.ModuleList(
            Cosine(2) if cosine else nn.Linear(WIDTH, 2) for _ in range(heads)
        )

    def forward(self, x):
        features = self.model(x)
        return [head(features) for head in self.heads]


class DER(nn.Module):
    def __init__(self):
        super().__init__()
        self.convnets = nn.ModuleList([Backbone(dead_head=True)])
        self.fc = nn.Linear(WIDTH, 2)

    def forward(self, x):
        return self.fc(torch.cat([net(x) for net in self.convnets], 1))
