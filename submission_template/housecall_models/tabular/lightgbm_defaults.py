"""LightGBM's defaults, in a separate module so that other models do not import LightGBM."""

from lightgbm import LGBMClassifier

from housecall_models.tabular.selection import THREAD_COUNT


def create_lightgbm_classifier(seed: int) -> LGBMClassifier:
    """Create a classifier with LightGBM's defaults, made deterministic.

    By default LightGBM chooses between row-wise and column-wise layouts by timing both, so the
    choice can differ between runs. `force_col_wise` fixes the layout.
    """
    return LGBMClassifier(
        random_state=seed, n_jobs=THREAD_COUNT, deterministic=True, force_col_wise=True, verbose=-1
    )
