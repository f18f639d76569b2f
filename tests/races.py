"""TensorFlow runs a graph's ops in any order that their inputs allow. This tries the worst one."""

import tensorflow as tf

import kprep


def assert_refusal_cannot_lose_a_race(function, specs, inputs):
    """Runs every op that does not wait for the first check to fail.

    None may fail by itself, which would hide our message, or make more than a limit allows.
    """

    def run(*values):
        function(*values)

    wrapped = tf.compat.v1.wrap_function(run, specs)
    values = tf.nest.flatten(inputs, expand_composites=True)
    feeds = wrapped.inputs[: len(values)]
    ops = wrapped.graph.get_operations()

    def fails(check):
        return not wrapped.prune(feeds, check.inputs[0])(*values)

    waiting = {next(op for op in ops if op.type == "Assert" and fails(op))}
    for op in ops:
        if not waiting.isdisjoint([*op.control_inputs, *(x.op for x in op.inputs)]):
            waiting.add(op)
    made = [x for op in ops if op not in waiting for x in op.outputs if x.dtype != tf.resource]
    try:
        results = wrapped.prune(feeds, made)(*values)
    except tf.errors.OpError as error:
        raise AssertionError(f"An op can fail ahead of the check: {error.message}") from None
    most = max(kprep.limits.crossed_ids, *(int(tf.size(x)) for x in values))
    for tensor, result in zip(made, results, strict=True):
        cells = result.shape.num_elements()
        is_small = cells <= most and cells * result.dtype.size <= kprep.limits.dense_bytes
        assert is_small, f"{tensor.name} of shape {result.shape} can be made ahead of the check"
