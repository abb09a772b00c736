"""Who won a case. Two runs on like machines differ by up to 5%, so less than that is a tie."""

from typing import Literal

TIE_MARGIN = 0.05


def outcome(speed: float) -> Literal["win", "tie", "loss"]:
    """`speed` is the best rival's time over Quire's."""
    if speed >= 1 + TIE_MARGIN:
        return "win"
    return "loss" if speed <= 1 / (1 + TIE_MARGIN) else "tie"
