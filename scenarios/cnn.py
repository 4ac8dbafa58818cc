"""How much longer than its forward pass does a CNN's backward pass take?

tracekit record scenarios/cnn.py
"""

import torch
from torchvision.models import get_model

from tracekit import phase, scenario

MODELS = ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "alexnet", "vgg16"]


@scenario(model=MODELS, batch=1, image=224)
def cnn(device, model, batch, image):
    network = get_model(model).to(device)
    images = torch.randn(batch, 3, image, image, device=device)
    gradient = torch.randn(batch, 1000, device=device)

    def step():
        network.zero_grad()
        with phase("forward"):
            output = network(images)
        with phase("backward"):
            output.backward(gradient)

    torch.backends.cudnn.benchmark = True
    yield step
