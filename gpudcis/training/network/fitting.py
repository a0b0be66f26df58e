"""Fitting the tissue network with PyTorch."""

from collections.abc import Sequence

import numpy as np
import torch

from gpudcis.models.network import NetworkClass, TissueNetwork
from gpudcis.training.network.crops import CROP_PX, CropSampler
from gpudcis.training.network.module import NetworkModule
from gpudcis.training.sampling import Sampler, SlideSample

MATRIX_LEARNING_RATE, VECTOR_LEARNING_RATE = 0.02, 0.006
MATRIX_WEIGHT_DECAY = 0.03
MOMENTUM = 0.9
WARMUP_STEP_COUNT = 30
DECAY_FRACTION = 0.7
"""The learning rates fall linearly over this last fraction of the steps."""
LOGIT_PENALTY = 1e-4
"""Keeps the logits within their quantized range."""
SMALL_CROP_FRACTION = 0.75
"""This first fraction of the steps takes crops of half the side, so that a batch has four times as many slides."""
LOCAL_LOSS_WEIGHT = 0.3
STROMA_PRIOR_WEIGHT = 0.15
"""Of a weak `STROMA` label on cells that may be stroma, which otherwise drift to any class that they may have."""
CALIBRATION_BATCH_COUNT = 4


def fit_network(sampler: Sampler, samples: Sequence[SlideSample]) -> TissueNetwork:
    """Train a network from random weights on `samples`, for `training.network_steps` steps, and quantize it."""
    settings = sampler.settings.training
    crops, step_count = CropSampler(samples, settings.seed), settings.network_steps
    torch.manual_seed(settings.seed)
    torch.set_num_threads(sampler.thread_count)
    device = torch.device("cuda" if sampler.device.cuda and torch.cuda.is_available() else "cpu")
    module = NetworkModule().to(device)
    parts = module.head, module.local_head, *(layer.norm for layer in module.layers)
    vectors = [vector for part in parts for vector in part.parameters()]
    optimizer = torch.optim.AdamW(vectors, betas=(MOMENTUM, 0.99), weight_decay=0.01)
    velocities = [torch.zeros_like(layer.weight) for layer in module.layers]
    class_bits = 1 << torch.arange(len(NetworkClass), device=device)[:, None, None]
    for step in range(step_count):
        images, labels, locations = crops.sample_batch(
            CROP_PX // 2 if step < SMALL_CROP_FRACTION * step_count else CROP_PX
        )
        logits, local_logits = module(torch.from_numpy(images).to(device))
        is_excluded = (torch.from_numpy(labels.astype(np.int64)).to(device)[:, None] & class_bits) == 0
        module.zero_grad()
        (_compute_loss(logits, is_excluded) + LOCAL_LOSS_WEIGHT * _compute_loss(local_logits, is_excluded)).backward()
        errors = (logits.detach().softmax(1) * is_excluded)[:, [NetworkClass.DCIS, NetworkClass.INVASIVE]]
        crops.add_hard_negative(locations[int(errors.square().sum((1, 2, 3)).argmax())])
        factor = min((step + 1) / WARMUP_STEP_COUNT, 1, (1 - step / step_count) / DECAY_FRACTION + 0.01)
        optimizer.param_groups[0]["lr"] = VECTOR_LEARNING_RATE * factor
        optimizer.step()
        _update_matrices(module, velocities, MATRIX_LEARNING_RATE * factor)
        sampler.report_progress("network", (step + 1) / step_count)
    images = np.concatenate([crops.sample_batch()[0] for _ in range(CALIBRATION_BATCH_COUNT)])
    return module.quantize(torch.from_numpy(images).to(device))


def _compute_loss(logits: torch.Tensor, is_excluded: torch.Tensor) -> torch.Tensor:
    """Return the mean negative log-likelihood of the set of classes that each cell may have, plus the penalties."""
    log_probabilities = logits.log_softmax(1)
    losses = -log_probabilities.masked_fill(is_excluded, -1e4).logsumexp(1)
    is_default = is_excluded[:, NetworkClass.DCIS] & ~is_excluded[:, NetworkClass.STROMA]
    losses -= STROMA_PRIOR_WEIGHT * is_default * log_probabilities[:, NetworkClass.STROMA]
    return losses.mean() + LOGIT_PENALTY * logits.square().mean()


@torch.no_grad()
def _update_matrices(module: NetworkModule, velocities: list[torch.Tensor], learning_rate: float) -> None:
    """Take one Muon step (Jordan et al., 2024). `torch.optim.Muon` uses bfloat16, which is slow on most CPUs."""
    for layer, velocity in zip(module.layers, velocities, strict=True):
        assert layer.weight.grad is not None
        gradient = layer.symmetrize_matrix(layer.weight.grad)
        update = gradient + MOMENTUM * velocity.mul_(MOMENTUM).add_(gradient)
        update /= update.norm() + 1e-7
        for _ in range(5):  # Newton-Schulz iterations, which bring the singular values close to 1.
            gram = update @ update.T
            update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
        layer.weight.mul_(1 - learning_rate * MATRIX_WEIGHT_DECAY).sub_(update, alpha=learning_rate)
        layer.symmetrize_parameters()
