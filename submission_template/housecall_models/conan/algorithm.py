"""Algorithm 1 of CONAN's paper: train the encoder and the detector, then augment the embeddings.

The encoder maps a patient's history to an embedding. The detector maps an embedding to a logit.
Stage 1 trains both networks. Stage 2 generates additional embeddings, and uses them to fine-tune
the detector.
"""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from housecall_models.conan import augmentation
from housecall_models.conan.augmentation import LabelledEmbeddings
from housecall_models.conan.network import Conan
from housecall_models.conan.options import ConanOptions
from housecall_models.neural import training
from housecall_models.neural.losses import compute_focal_loss
from housecall_models.neural.training import Model


def train(data_directory: Path, options: ConanOptions) -> Model[Conan]:
    model, real = run_stage_one(data_directory, options)
    run_stage_two(model.network, real, options)
    model.network.cpu()
    return model


def run_stage_one(
    data_directory: Path, options: ConanOptions
) -> tuple[Model[Conan], LabelledEmbeddings]:
    """Train the encoder and the detector. Return the model and the training embeddings.

    The encoder is frozen after this stage, so the embeddings are computed once.
    """
    device = training.initialize_torch(options.seed)
    tokenizer, train_examples, validation_examples = training.load_examples(data_directory, options)
    network = Conan(tokenizer.size, options).to(device)
    loss = partial(compute_focal_loss, averaging=options.averaging)
    training.fit(network, train_examples, validation_examples, loss, options)
    embeddings = training.compute_outputs(network.encoder, train_examples.histories)
    labels = torch.tensor(train_examples.labels).to(device)
    return Model(tokenizer, network), LabelledEmbeddings(embeddings, labels)


def run_stage_two(network: Conan, real: LabelledEmbeddings, options: ConanOptions) -> Tensor:
    """Fine-tune the detector, and return the generated embeddings."""
    # An ablation study runs this stage once for each of several settings, in one process. Reseeding
    # makes each result independent of the settings that ran before it.
    training.initialize_torch(options.seed)
    match options.gan:
        case "none":
            return real.embeddings[:0]
        case "ordinary":
            return augmentation.train_ordinary_gan(network.detector, real, options)
        case "complementary":
            generated = augmentation.train_complementary_gan(network.detector, real, options)
            statistics = augmentation.measure_displacement(network.detector, real, generated)
            summary = ", ".join(f"{name} {value:.3f}" for name, value in statistics.items())
            print(f"The generator: {summary}")
            return generated
