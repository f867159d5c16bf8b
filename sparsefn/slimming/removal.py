"""What to remove from a model, as checked settings."""

from __future__ import annotations

from dataclasses import dataclass

from sparsefn.base.validation import require_count, require_finite, require_within


@dataclass(frozen=True)
class Removal:
    """The keywords of `sf.slim`, which describes them."""

    width: float = 0.0
    heads: float = 0.0
    layers: float = 0
    experts: float = 0
    multiple: int | None = None
    recover: float = 0.0

    def __post_init__(self) -> None:
        amounts = {key: getattr(self, key) for key in ("width", "heads", "layers", "experts")}
        for key, amount in {**amounts, "recover": self.recover}.items():
            if isinstance(amount, bool) or not isinstance(amount, int | float):
                raise TypeError(f"{key} must be a number, not {amount!r}")
            require_finite(**{key: amount})
            require_within(key, amount, 0)
        for key, amount in amounts.items():
            may_count = key in ("layers", "experts")
            if amount >= 1 and (amount % 1 or not may_count):
                raise ValueError(
                    f"{key} is the share to remove, such as 0.25"
                    f"{', or a whole number' if may_count else ''}, and not {amount}"
                )
        if self.multiple is not None:
            require_count("multiple", self.multiple, least=1)
        if not any(amounts.values()):
            raise ValueError("there is nothing to remove. Give width, heads, layers or experts.")


def count_of(amount: float, total: int, what: str) -> int:
    """An amount below 1 is a share of `total`. Raises if that comes to none."""
    if not (count := int(amount) if amount >= 1 else int(amount * total + 0.5)):
        raise ValueError(f"{amount} of {total} {what} is less than one. Remove more.")
    return count
