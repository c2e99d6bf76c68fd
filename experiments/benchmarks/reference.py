"""The reference: the network of the paper's authors in PyTorch, with the fastest known settings.

The source network and the auxiliary loss are omitted, as they do not affect its classifier. The
data is one tensor in memory, Adam is fused, and inference folds batch norm into the convolutions.
It runs on a GPU if JAX does.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np
import torch
from jaxtyping import Complex64, Float, Int
from torch import nn

from csi2q_jax.datasets.frames import select_strongest_antenna
from experiments.benchmarks.numpy_transform import transform_with_numpy

CHANNELS, KERNEL_SIZE, BATCH_SIZE = (2, 16, 64, 16, 8), 7, 128
DEVICE = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")
torch.backends.cudnn.benchmark = True
type Csi = Complex64[np.ndarray, "frames antennas 52"]


def build_network(class_count: int) -> nn.Module:
    """Returns the network. Its convolutions have height 1, to allow the channels-last layout."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in itertools.pairwise(CHANNELS):
        layers += [
            nn.Conv2d(in_channels, out_channels, (1, KERNEL_SIZE), padding=(0, KERNEL_SIZE // 2)),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        ]
    head = nn.Flatten(), nn.Dropout(0.5), nn.Linear(320 * CHANNELS[-1], class_count)
    return nn.Sequential(*layers, *head).to(DEVICE)


def prepare_inputs(csi: Csi) -> torch.Tensor:
    """Returns the preamble of the strongest antenna of every frame of `csi`."""
    strongest = csi if csi.shape[1] == 1 else select_strongest_antenna(csi)
    preamble, _ = transform_with_numpy(strongest[:, 0])
    return torch.view_as_real(torch.from_numpy(preamble).to(DEVICE))[:, None].permute(0, 3, 1, 2)


def create_train_step(
    network: nn.Module, step_count: int
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Returns a function of a batch and its labels: Adam, with cosine decay over `step_count`."""
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)

    def train_step(batch: torch.Tensor, labels: torch.Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(batch.contiguous()), labels).backward()
        optimizer.step()
        schedule.step()

    return train_step


def train_network(
    preambles: torch.Tensor, labels: Int[np.ndarray, " frames"], epoch_count: int
) -> nn.Module:
    """Trains a new network.

    Args:
        preambles: The result of `prepare_inputs`.
        labels: Class index of each frame.
        epoch_count: Number of passes over the frames.

    Returns:
        The trained network.
    """
    torch.manual_seed(0)
    network, targets = build_network(labels.max() + 1), torch.from_numpy(labels).to(DEVICE)
    train_step = create_train_step(network, epoch_count * -(-len(labels) // BATCH_SIZE))
    for _ in range(epoch_count):
        for rows in torch.randperm(len(labels), device=DEVICE).split(BATCH_SIZE):
            train_step(preambles[rows], targets[rows])
    wait_for_device()
    return network


def wait_for_device() -> None:
    """Blocks until the work that is queued on a GPU is complete."""
    torch.get_device_module(DEVICE).synchronize()


def create_predictor(
    network: nn.Module, use_compiler: bool = False
) -> Callable[[Csi, int], tuple[Float[np.ndarray, " frames"], Int[np.ndarray, " frames"]]]:
    """Prepares a network for inference.

    Args:
        network: The result of `build_network` or `train_network`.
        use_compiler: Whether to apply `torch.compile`.

    Returns:
        A function from CSI and a batch size to each frame's top probability and class index.
    """
    layers: list[nn.Module] = []
    for layer in network.eval().children():
        if isinstance(layer, nn.BatchNorm2d):
            layers.append(nn.utils.fuse_conv_bn_eval(layers.pop(), layer))
        elif not isinstance(layer, nn.Dropout):
            layers.append(layer)
    fused = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    if use_compiler:
        fused = torch.compile(fused, dynamic=False, options={"freezing": True})

    @torch.inference_mode()
    def predict(csi: Csi, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        logits = torch.cat([fused(batch) for batch in prepare_inputs(csi).split(batch_size)])
        top = logits.softmax(-1).max(-1)
        return top.values.cpu().numpy(), top.indices.cpu().numpy()

    return predict
