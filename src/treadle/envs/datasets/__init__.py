"""Rows from Parquet, JSON Lines, JSON and YAML files, for any environment."""

from treadle.envs.datasets.dataset import Dataset

__all__ = ["Dataset"]
