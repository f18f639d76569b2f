"""Checks on the arguments that `encode` and the layers share."""

import numbers


def check_choice(owner: str, name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{owner} got {name}={value!r}. Use one of {choices}.")


def checked_size(owner: str, name: str, value: object, least: int = 1) -> int:
    is_bool = isinstance(value, bool)
    if is_bool or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
        raise ValueError(f"{owner} got {name}={value!r}. Pass an integer of {least} or more.")
    return int(value)


def check_sparse(owner: str, sparse: bool, output_mode: str) -> None:
    if sparse and output_mode == "int":
        raise ValueError(
            f'{owner} got sparse=True with output_mode="int". Pick a mode that gives vectors, '
            'such as "one_hot".'
        )


def check_idf_weights(owner: str, idf_weights: object, output_mode: str) -> None:
    if (idf_weights is None) == (output_mode == "tf_idf"):
        raise ValueError(
            f'{owner} takes idf_weights with output_mode="tf_idf" and no other, but got '
            f"{'none' if idf_weights is None else 'them'} with {output_mode!r}."
        )


def checked_salt(owner: str, salt: object) -> tuple[int, int] | None:
    if salt is None:
        return None
    pair = salt if isinstance(salt, list | tuple) else (salt, salt)
    if len(pair) != 2 or not all(
        isinstance(part, numbers.Integral) and -(2**63) <= int(part) < 2**64 for part in pair
    ):
        raise ValueError(f"{owner} got salt={salt!r}. Pass a 64-bit integer or a pair of them.")
    return int(pair[0]), int(pair[1])
