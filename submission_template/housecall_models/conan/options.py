"""CONAN's options. Equation numbers refer to CONAN's paper."""

from dataclasses import dataclass
from typing import Literal

from housecall_models.neural.losses import Averaging
from housecall_models.neural.training import NeuralOptions

Distance = Literal["row", "squared", "batch", "summed-squared"]


@dataclass(frozen=True)
class ConanOptions(NeuralOptions):
    learning_rate: float = 3e-4
    # The fraction of codes that each training step drops.
    code_dropout: float = 0.25
    layers: int = 1
    heads: int = 4
    averaging: Averaging = "pooled"
    gan: Literal["complementary", "ordinary", "none"] = "complementary"
    gan_steps: int = 1000
    # The detector's learning rate in stage 2.
    detector_rate: float = 1e-4
    adversarial_weight: float = 0.05  # Lambda in Eq. 4.
    distance_weight: float = 1.0
    distance: Distance = "row"
    entropy_weight: float = 0.05  # Eta in Eq. 7.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_option("code_dropout", self.code_dropout < 1, "under 1")
        self.check_option("layers", self.layers > 0, "1 or more")
        self.check_option("width", self.width % 2 == 0, "even")
        self.check_option(
            "heads", self.heads > 0 and self.width % self.heads == 0, "a factor of width"
        )
