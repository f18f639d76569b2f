"""Predicts late arrivals from the raw flights table, on the backend that KERAS_BACKEND names."""

import keras
import pandas as pd
from flight_data import is_late, load_flights
from sklearn.metrics import roc_auc_score

import kprep

COLUMNS = ["carrier", "origin", "dest", "tailnum", "hour", "distance", "day"]
CROSSES = [
    kprep.FeatureSpace.cross(("carrier", "origin", "dest"), 2048),
    kprep.FeatureSpace.cross(("day", "origin"), 4096),
]


def test_auc(train: pd.DataFrame, test: pd.DataFrame, space: kprep.FeatureSpace) -> float:
    output = keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros")(
        space.get_encoded_features()
    )
    model = kprep.Model(space.get_inputs(), output)
    model.compile(keras.optimizers.Adagrad(1.0), "binary_crossentropy")
    model.fit(train, is_late(train), batch_size=1024, epochs=4, verbose=0)
    return float(roc_auc_score(is_late(test), model.predict(test, batch_size=4096, verbose=0)))


def main() -> None:
    keras.utils.set_random_seed(0)
    flights = load_flights().sample(frac=1, random_state=0)
    flights["day"] = flights["time_hour"].str[:10]
    cut = len(flights) * 4 // 5
    train, test = flights[:cut], flights[cut:]
    print(f"{keras.backend.backend()}: {len(train):,} flights to train, {len(test):,} to test\n")

    plain = kprep.FeatureSpace.from_data(train[COLUMNS], sparse=True)
    crossed = kprep.FeatureSpace.from_data(train[COLUMNS], crosses=CROSSES, sparse=True)
    crossed.summary()
    print(f"\nTest AUC without crosses: {test_auc(train, test, plain):.4f}")
    print(f"Test AUC with crosses:    {test_auc(train, test, crossed):.4f}")


if __name__ == "__main__":
    main()
