"""Keeps a Sequential model's class through `keras.models.clone_model`."""

import inspect

import keras


def clone_being_made(model: keras.Sequential) -> keras.Sequential | None:
    """The plain model that `clone_model` has just made of `model`, if that is who is asking.

    Keras names its own class there and offers no hook. Its last step is to ask whether the
    original is `compiled`, and the clone is then among the asker's variables.
    """
    frame = inspect.currentframe()
    # Past this function, and the property.
    for _ in range(2):
        frame = frame and frame.f_back
    if not (frame and frame.f_back and frame.f_back.f_code is keras.models.clone_model.__code__):
        return None
    plain = (x for x in frame.f_locals.values() if type(x) is keras.Sequential)
    return next((x for x in plain if x.name == model.name), None)
