"""Stage 2 of the CONAN paper's Algorithm 1: trains a generator and fine-tunes the detector.

The patients' embeddings are fixed. A positive is a case's embedding, and a negative is a non-case's
embedding. A displacement is the generator's output minus its input.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from housecall_models.conan.network import build_classifier_head
from housecall_models.conan.options import ConanOptions
from housecall_models.neural.losses import compute_focal_loss
from housecall_models.neural.training import create_rmsprop, run_optimizer_step

BATCH_SIZE = 512
GENERATOR_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class LabelledEmbeddings:
    embeddings: Tensor
    labels: Tensor


def compute_generator_loss(logits: Tensor, displacement: Tensor, options: ConanOptions) -> Tensor:
    """Compute Eq. 4. `logits` is the detector's output for the generated embeddings."""
    match options.distance:
        case "row":
            distance: Tensor = torch.linalg.vector_norm(displacement, dim=1).mean()
        case "squared":
            distance = displacement.square().sum(dim=1).mean()
        case "batch":
            distance = torch.linalg.vector_norm(displacement)
        case "summed-squared":
            distance = displacement.square().sum()
    adversarial_loss = -logsigmoid(logits).mean()
    return options.adversarial_weight * adversarial_loss + options.distance_weight * distance


def compute_entropy(logits: Tensor) -> Tensor:
    """Compute Eq. 6, the mean binary entropy in nats."""
    probability = logits.sigmoid()
    return -(probability * logsigmoid(logits) + (1 - probability) * logsigmoid(-logits)).mean()


def train_complementary_gan(
    detector: nn.Module, real: LabelledEmbeddings, options: ConanOptions
) -> Tensor:
    """Fine-tune the detector by Eq. 7. Return the generator's output for each negative."""
    negatives = real.embeddings[~real.labels]
    generator = _build_generator(options.width).to(negatives.device)
    generator_optimizer = create_rmsprop(generator.parameters(), GENERATOR_LEARNING_RATE)
    detector_optimizer = create_rmsprop(detector.parameters(), options.detector_rate)
    for _ in range(options.gan_steps):
        inputs = negatives[_sample_batch_rows(negatives)]
        generated = generator(inputs)
        run_optimizer_step(
            generator_optimizer,
            compute_generator_loss(detector(generated), generated - inputs, options),
        )
        with torch.no_grad():
            generated = generator(inputs)
        rows = _sample_batch_rows(real.labels)
        detection_loss = compute_focal_loss(
            detector(real.embeddings[rows]), real.labels[rows], options.averaging
        )
        run_optimizer_step(
            detector_optimizer,
            detection_loss + options.entropy_weight * compute_entropy(detector(generated)),
        )
    embeddings: Tensor = generator(negatives).detach()
    return embeddings


def train_ordinary_gan(
    detector: nn.Module, real: LabelledEmbeddings, options: ConanOptions
) -> Tensor:
    """Fine-tune the detector on real positives and as many positives generated from noise.

    Return one generated embedding for each real positive.
    """
    positives = real.embeddings[real.labels]
    generator = _build_generator(options.width).to(positives.device)
    discriminator = build_classifier_head(options.width).to(positives.device)
    generator_optimizer = create_rmsprop(generator.parameters(), GENERATOR_LEARNING_RATE)
    discriminator_optimizer = create_rmsprop(discriminator.parameters(), GENERATOR_LEARNING_RATE)
    detector_optimizer = create_rmsprop(detector.parameters(), options.detector_rate)
    generated_count = max(1, BATCH_SIZE * len(positives) // len(real.labels))
    for _ in range(options.gan_steps):
        real_positives = positives[_sample_batch_rows(positives)]
        generated = generator(torch.randn_like(real_positives))
        run_optimizer_step(generator_optimizer, -logsigmoid(discriminator(generated)).mean())
        generated = generated.detach()
        real_log_likelihood = logsigmoid(discriminator(real_positives))
        generated_log_likelihood = logsigmoid(-discriminator(generated))
        discriminator_loss = -(real_log_likelihood + generated_log_likelihood).mean()
        run_optimizer_step(discriminator_optimizer, discriminator_loss)
        rows = _sample_batch_rows(real.labels)
        logits = detector(torch.cat([real.embeddings[rows], generated[:generated_count]]))
        labels = torch.cat([real.labels[rows], real.labels.new_ones(generated_count)])
        run_optimizer_step(
            detector_optimizer, compute_focal_loss(logits, labels, options.averaging)
        )
    embeddings: Tensor = generator(torch.randn_like(positives)).detach()
    return embeddings


@torch.no_grad()
def measure_displacement(
    detector: nn.Module, real: LabelledEmbeddings, generated: Tensor
) -> dict[str, float]:
    """Return statistics that show whether the generator does more than copy its input."""
    negatives = real.embeddings[~real.labels]
    return {
        "displacement": (generated - negatives).norm(dim=1).mean().item(),
        "spread": (negatives - negatives.mean(dim=0)).norm(dim=1).mean().item(),
        "positive_before": (detector(negatives) > 0).float().mean().item(),
        "positive_after": (detector(generated) > 0).float().mean().item(),
    }


def _build_generator(width: int) -> nn.Module:
    hidden_layers = [
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
    ]
    return nn.Sequential(*hidden_layers, nn.Linear(width, width))


def _sample_batch_rows(rows: Tensor) -> Tensor:
    return torch.randint(len(rows), (BATCH_SIZE,), device=rows.device)
