"""How the quality benchmark splits a table, and scores predictions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score


@dataclass(frozen=True)
class Split:
    """A random fifth of the rows is the test set."""

    train: pd.DataFrame
    test: pd.DataFrame
    label: str

    @classmethod
    def of(cls, table: pd.DataFrame, label: str, rows: int | None = None, seed: int = 0) -> Self:
        table = table.dropna(subset=[label]).sample(frac=1, random_state=seed)[:rows]
        table, cut = table.reset_index(drop=True), len(table) * 4 // 5
        return cls(table[:cut], table[cut:], label)

    @property
    def has_classes(self) -> bool:
        labels = self.train[self.label]
        return not pd.api.types.is_numeric_dtype(labels) or labels.nunique() == 2

    def for_peers(self) -> tuple[pd.DataFrame, pd.Series, pd.DataFrame, bool]:
        train, test = (part.drop(columns=self.label) for part in (self.train, self.test))
        return train, self.train[self.label], test, self.has_classes

    def error(self, predictions: np.ndarray) -> float:
        """1 - AUC, averaged over the classes; or RMSE over the label's standard deviation."""
        truth = self.test[self.label].to_numpy()
        if not self.has_classes:
            return float(np.sqrt(np.mean((predictions.ravel() - truth) ** 2)) / truth.std())
        classes = sorted(set(self.train[self.label]))
        pairs = zip(classes[::-1], predictions.T[::-1], strict=False)
        areas = [roc_auc_score(truth == name, scores) for name, scores in pairs if name in truth]
        return 1 - float(np.mean(areas))
