"""Predicts late arrivals from the raw flights table, on the backend that KERAS_BACKEND names."""

import keras
from flight_data import KNOWN_BEFORE_DEPARTURE, is_late, load_flights
from sklearn.metrics import roc_auc_score

import kprep


def main() -> None:
    keras.utils.set_random_seed(0)
    flights = load_flights().sample(frac=1, random_state=0)
    arrival = is_late(flights).map({True: "late", False: "in time"})
    flights = flights[KNOWN_BEFORE_DEPARTURE].assign(arrival=arrival)
    cut = len(flights) * 4 // 5
    train, test = flights[:cut], flights[cut:]
    print(f"{keras.backend.backend()}: {len(train):,} flights to train, {len(test):,} to test\n")

    space = kprep.FeatureSpace.from_data(train, label="arrival")
    space.summary()

    hidden = keras.layers.Dense(64, "relu")(space.get_encoded_features())
    model = kprep.Model(space.get_inputs(), keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
    model.fit(train, "arrival", batch_size=1024, epochs=2, verbose=0)

    chances = model.predict(test, batch_size=4096, verbose=0)
    is_right = space.decode_predictions(chances) == test["arrival"]
    print(f"\nTest AUC:      {roc_auc_score(test['arrival'] == 'late', chances):.4f}")
    print(f"Test accuracy: {is_right.mean():.4f}")


if __name__ == "__main__":
    main()
