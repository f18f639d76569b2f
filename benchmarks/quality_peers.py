"""Predictions of gradient boosting, with each library's defaults."""

import catboost
import numpy as np
import pandas as pd
import skrub


def skrub_predictions(
    train: pd.DataFrame, y: pd.Series, test: pd.DataFrame, has_classes: bool
) -> np.ndarray:
    model = skrub.tabular_pipeline("classifier" if has_classes else "regressor")
    model.set_params(**{f"{model.steps[-1][0]}__random_state": 0}).fit(train, y)
    return model.predict_proba(test) if has_classes else model.predict(test)


def catboost_predictions(
    train: pd.DataFrame, y: pd.Series, test: pd.DataFrame, has_classes: bool
) -> np.ndarray:
    cleaner = skrub.Cleaner().fit(train)
    train, test = (_for_catboost(cleaner.transform(part)) for part in (train, test))
    categories = [name for name in train if not pd.api.types.is_numeric_dtype(train[name])]
    kind = catboost.CatBoostClassifier if has_classes else catboost.CatBoostRegressor
    model = kind(cat_features=categories, verbose=0, allow_writing_files=False).fit(train, y)
    return model.predict_proba(test) if has_classes else model.predict(test)


def _for_catboost(table: pd.DataFrame) -> pd.DataFrame:
    """It takes no dates and no missing category, so it gets what its users would give it."""
    columns = {}
    for name, column in table.items():
        if pd.api.types.is_datetime64_any_dtype(column):
            columns[name] = (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds()
            for part in ("month", "day", "weekday", "hour"):
                columns[f"{name} {part}"] = getattr(column.dt, part)
        elif pd.api.types.is_numeric_dtype(column):
            columns[name] = column.astype(float)
        else:
            columns[name] = column.astype(object).fillna("").astype(str)
    return pd.DataFrame(columns)


PEERS = {"skrub": skrub_predictions, "CatBoost": catboost_predictions}
