"""Implements the paper "CONAN: Complementary Pattern Augmentation for Rare Disease Detection".

Equation and algorithm numbers in this package refer to that paper.
"""
