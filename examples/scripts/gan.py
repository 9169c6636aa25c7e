"""A GAN, whose step has two models, two optimizers and three backward passes."""

import torch
from torch import nn

generator = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())
critic_optimizer = torch.optim.Adam(critic.parameters())
generator_optimizer = torch.optim.Adam(generator.parameters())
criterion, real, fake = nn.BCELoss(), torch.ones(32, 1), torch.zeros(32, 1)

for _ in range(100_000):
    critic.zero_grad()
    criterion(critic(torch.randn(32, 2) + 3), real).backward()
    generated = generator(torch.randn(32, 8))
    criterion(critic(generated.detach()), fake).backward()
    critic_optimizer.step()

    generator.zero_grad()
    criterion(critic(generated), real).backward()
    generator_optimizer.step()
