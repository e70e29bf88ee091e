"""A physics-informed network for Burgers' equation, whose loss holds second derivatives."""

import math

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, sizes=(8, 10, 10, 1)):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(2, sizes[0] // 2))
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in zip(sizes, sizes[1:]):  # noqa: RUF007
            self.weights.append(nn.Parameter(nn.init.xavier_normal_(torch.empty(fan_in, fan_out))))
            self.biases.append(nn.Parameter(torch.zeros(fan_out)))
        self.log_viscosity = nn.Parameter(torch.tensor([math.log(0.1)]))

    def forward(self, x, t):
        phases = torch.hstack([x, t]).mm(self.frequencies)
        h = torch.cat([phases.sin(), phases.cos()], -1)
        for w, b in zip(self.weights[:-1], self.biases[:-1]):
            h = torch.tanh(torch.addmm(b, h, w))
        return h @ self.weights[-1] + self.biases[-1]


def derivative(u, x):
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)[0]


def batch(n):
    return (torch.empty(n, 2).uniform_(-1, 1),)


def loss(model, points):
    x, t = (points[:, i : i + 1].clone().requires_grad_() for i in range(2))
    u = model(x, t)
    u_x = derivative(u, x)
    residual = derivative(u, t) + u * u_x - model.log_viscosity.exp() * derivative(u_x, x)
    initial = model(x, torch.zeros_like(t)) + torch.sin(torch.pi * x)
    return residual.square().mean() + torch.mean(initial**2)
