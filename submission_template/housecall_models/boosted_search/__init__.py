"""The DREAM Challenge method that searches over AdaBoost and CatBoost."""
