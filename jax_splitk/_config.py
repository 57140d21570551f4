"""The user's options."""

import dataclasses
import operator
from typing import Any, Literal

import numpy as np

# A word's position is its value in the custom call.
REDUCTIONS = ("auto", "cluster", "workspace")
SWIZZLES = ("auto", "identity", "horizontal")
ACTIVATIONS = (None, "relu", "gelu", "silu")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Options for a product. Frozen and hashable, so it can be a static argument of `jax.jit`.

    `slices`, `reduction` and `swizzle` force the forward product alone, and are never ignored: what cannot be honoured
    raises. `batch_invariant` and `fallback` carry over to derivatives.

    Attributes:
        slices: How many parts K is cut into, clamped to `ceil(K / 64)`. `None` leaves it to the planner.
        reduction: Where the parts are added: `"cluster"` in shared memory, in the same launch (Hopper only, at most 16
            slices), or `"workspace"` by a second kernel.
        swizzle: The order in which blocks take output tiles: `"identity"` is M fastest, `"horizontal"` N fastest.
        batch_invariant: Make an output element's bits independent of M, N, the batch, `vmap`, the layouts and the
            element's position. A product that no kernel can compute then raises. With `rewrite`, it covers the sums and
            the arithmetic between products too.
        fallback: Let XLA's dot take the products that it does better. With `False` it takes none.
    """

    slices: int | None = None
    reduction: Literal["auto", "cluster", "workspace"] = "auto"
    swizzle: Literal["auto", "identity", "horizontal"] = "auto"
    batch_invariant: bool = False
    fallback: bool = True

    def __post_init__(self) -> None:
        if self.slices is not None:
            object.__setattr__(self, "slices", check_positive("slices", self.slices))
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("swizzle", self.swizzle, SWIZZLES)
        object.__setattr__(self, "batch_invariant", check_flag("batch_invariant", self.batch_invariant))
        object.__setattr__(self, "fallback", check_flag("fallback", self.fallback))


def check_positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value!r}")
    return operator.index(value)


def check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_config(config: Any) -> Config:
    if config is None:
        return DEFAULT
    if not isinstance(config, Config):
        raise TypeError(f"config must be a jax_splitk.Config or None, got {config!r}")
    return config


def demands(config: Config) -> str:
    """The options that rule out XLA's dot, as the user wrote them. Empty if there are none."""
    options = dataclasses.asdict(config)
    return ", ".join(f"{name}={value!r}" for name, value in options.items() if value != getattr(DEFAULT, name))


def for_derivatives(config: Config) -> Config:
    return Config(batch_invariant=config.batch_invariant, fallback=config.fallback)


DEFAULT = Config()
