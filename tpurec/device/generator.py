"""The source of the keys of the device's random operators."""

import torch

generator = torch.Generator().manual_seed(torch.initial_seed())
