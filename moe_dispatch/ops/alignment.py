"""Holds the order of a batch's slots, once they are sorted by expert."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Alignment:
    """Holds the slots in the order of their experts, and within an expert in their own order. `align` makes it.

    Two tokens with the ids [[2, 0], [2, -1]] have the slots 0 to 3. Among three experts, they give:

        offsets      [0, 1, 1, 3]        expert 0 has row 0, expert 1 has none, and expert 2 has rows 1 and 2
        slot_of_row  [1, 0, 2, -1]
        row_of_slot  [[1, 0], [2, -1]]
    """

    offsets: Tensor  # int32 [experts + shared + 1]
    slot_of_row: Tensor  # int32 [slots]
    row_of_slot: Tensor  # int32 [T, K + shared]
    shared: int
