"""The part of a layer that one rank holds."""

from dataclasses import dataclass

from ..base.errors import InvalidInputError


@dataclass(frozen=True)
class Share:
    """The first rank's, as a layer of its own: every slot goes to an expert that it holds."""

    tp: int
    ep: int

    def __str__(self) -> str:
        return "".join(f" {name}{ranks}" for name, ranks in (("tp", self.tp), ("ep", self.ep)) if ranks > 1)

    def of_experts(self, experts: int, k: int) -> tuple[int, int]:
        """Its E and K."""
        for flag, count in (("-k", k), ("--ep", self.ep)):
            if count > experts:
                raise InvalidInputError(f"{flag} must be at most the layer's {experts} experts, got {count}")
        held = -(-experts // self.ep)
        return held, min(k, held)

    def of_intermediate(self, intermediate: int) -> int:
        if intermediate % self.tp:
            raise InvalidInputError(f"--tp must divide the layer's I={intermediate}, got {self.tp}")
        return intermediate // self.tp
