"""Small models that predict as the frameworks' classes do, and that studies copy as a file."""

import torch
from torch import nn
from torch.nn.functional import normalize


class Widening(nn.Module):
    """As PyCIL's DERNet: a branch for each task, one head on them all, and one for training."""

    def __init__(self, branch, width):
        super().__init__()
        self.branch, self.width = [branch], width
        self.convnets, self.fc, self.aux_fc = nn.ModuleList(), None, None

    def update_fc(self, classes):
        known = self.fc.out_features if self.fc else 0
        self.convnets.append(self.branch[0]())
        self.fc = nn.Linear(self.width * len(self.convnets), classes)
        self.aux_fc = nn.Linear(self.width, classes - known + 1)

    def forward(self, x):
        features = torch.cat([branch(x) for branch in self.convnets], 1)
        logits, aux = self.fc(features), self.aux_fc(features[:, -self.width :])
        return {"logits": logits, "aux_logits": aux, "features": features}


class Pool(nn.Module):
    """As PILOT's Prompt: each query takes the prompt of the nearest key, or the batch's
    majority."""

    def __init__(self, size, width, vote):
        super().__init__()
        self.prompt = nn.Parameter(torch.zeros(size, width))
        self.prompt_key, self.vote = nn.Parameter(torch.randn(size, width)), vote

    def forward(self, query):
        chosen = (normalize(query) @ normalize(self.prompt_key).T).argmax(1)
        return self.prompt[chosen.bincount().argmax().expand(len(query)) if self.vote else chosen]


class Prompted(nn.Module):
    """As CODA-Prompt's net: the backbone runs once for the query, and again with the prompt."""

    def __init__(self, net, size=2, vote=False):
        super().__init__()
        self.embed, self.blocks, self.head = net.embed, net.blocks, net.head
        self.pool = Pool(size, net.head.in_features, vote)

    def forward(self, x):
        prompt, h = self.pool(self.blocks(self.embed(x))), self.embed(x)
        for number, block in enumerate(self.blocks):
            h = block(h + prompt if number == 1 else h)
        return self.head(h)


class MultiHead(nn.Module):
    """As Avalanche's MultiHeadClassifier: told the task, it gives that task's logits alone."""

    def __init__(self, body, width, tasks=1):
        super().__init__()
        self.body = body
        self.classifiers = nn.ModuleDict({str(t): nn.Linear(width, 2) for t in range(tasks)})
        for task in range(tasks):
            self.register_buffer(f"active_units_T{task}", torch.ones(2, dtype=torch.int8))

    def forward(self, x, task_labels):
        active = self._buffers[f"active_units_T{task_labels}"].bool()
        return self.classifiers[str(task_labels)](self.body(x)).masked_fill(~active, -1000)
