"""A DCGAN whose discriminator has spectral norm and a gradient penalty."""

import torch
import torch.nn as nn
from torch.nn.utils import spectral_norm


def weights_init(m):
    classname = m.__class__.__name__
    if classname.find("Conv") != -1:
        nn.init.normal_(m.weight.data, 0.0, 0.2)
    elif classname.find("BatchNorm") != -1:
        nn.init.normal_(m.weight.data, 1.0, 0.02)
        nn.init.constant_(m.bias.data, 0)


class Model(nn.Module):
    def __init__(self, nz=6, width=4):
        super().__init__()
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(nz, width * 2, 4, 1, 0, bias=False),
            nn.BatchNorm2d(width * 2),
            nn.ReLU(True),
            nn.ConvTranspose2d(width * 2, width, 4, 2, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(True),
            nn.ConvTranspose2d(width, 3, 4, 2, 1, bias=False),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            spectral_norm(nn.Conv2d(3, width, 4, 2, 1, bias=False)),
            nn.LeakyReLU(0.2, inplace=True),
            spectral_norm(nn.Conv2d(width, width * 2, 4, 2, 1, bias=False)),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(width * 2, 1, 4, 1, 0, bias=False),
            nn.Sigmoid(),
        )
        self.apply(weights_init)


def batch(n):
    return torch.rand(n, 3, 16, 16) * 2 - 1, torch.randn(n, 6, 1, 1), torch.rand(n, 1, 1, 1)


def loss(model, real, noise, alpha):
    net_d, criterion = model.discriminator, nn.BCELoss()
    label = torch.full((real.size(0),), 1.0, dtype=torch.float, device=real.device)
    fake = model.generator(noise)
    err_d = criterion(net_d(real).view(-1), label)
    err_d = err_d + criterion(net_d(fake.detach()).view(-1), torch.zeros_like(label))
    mixed = (alpha * real + (1 - alpha) * fake.detach()).requires_grad_(True)
    scores = net_d(mixed)
    slopes = torch.autograd.grad(
        outputs=scores,
        inputs=mixed,
        grad_outputs=torch.ones_like(scores),
        create_graph=True,
        retain_graph=True,
        only_inputs=True,
    )[0]
    penalty = ((slopes.view(slopes.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()
    return err_d + 10 * penalty + criterion(net_d(fake).view(-1), label)
