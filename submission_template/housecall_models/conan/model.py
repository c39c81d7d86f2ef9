"""CONAN's entry point. The method and its options are in housecall_models/conan."""

from housecall_models.conan.algorithm import train
from housecall_models.conan.options import ConanOptions
from housecall_models.neural.training import infer
from housecall_models.shared import stages

if __name__ == "__main__":
    stages.run(train, infer, ConanOptions)
