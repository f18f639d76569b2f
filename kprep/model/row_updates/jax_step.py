"""A training step on jax that differentiates with respect to the rows that were read."""

import keras

from kprep.layers.core.row_reads import reading_with
from kprep.model.jax_state import State
from kprep.shims import Tensor


def train_step(model: keras.Model, state: State, data: object) -> tuple[dict[str, Tensor], State]:
    """Takes and gives what Keras's own `train_step` does."""
    from kprep.shims.rows.jax import Read, gradients_by_row

    weights, others, of_optimizer, of_metrics = state
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    optimizer, variables = model.optimizer, enumerate(model.trainable_variables)
    places = {id(v): place for place, v in variables if optimizer.trains_by_rows(v)}

    def loss_of(
        weights: list[Tensor], read: Read
    ) -> tuple[Tensor, tuple[Tensor, Tensor, list[Tensor], list[Tensor]]]:
        def reader(table: keras.Variable, ids: Tensor) -> Tensor | None:
            return read(places[id(table)], ids) if id(table) in places else None

        with reading_with(reader):
            return model.compute_loss_and_updates(
                weights,
                others,
                of_metrics,
                x,
                y,
                sample_weight,
                training=True,
                optimizer_variables=of_optimizer,
            )

    results, gradients = gradients_by_row(loss_of, weights, list(places.values()))
    loss, predictions, new_others, measured = results
    weights, new_of_optimizer = optimizer.stateless_apply(of_optimizer, gradients, weights)
    with keras.StatelessScope(zip(model.metrics_variables, measured, strict=True)) as scope:
        # The first of Keras's own list is the mean loss. A subclass may list other metrics.
        mean_loss = keras.Model.metrics.fget(model)[0]
        mean_loss.update_state(loss, sample_weight=keras.tree.flatten(x)[0].shape[0])
        logs = model.compute_metrics(x, y, predictions, sample_weight)
    measured = list(map(scope.get_current_value, model.metrics_variables))
    return logs, (weights, new_others, new_of_optimizer, measured)
