"""Small networks as people write them, idioms and all. None draws random numbers or branches on data."""

from zoo import attention, convolutions, dense, recurrent, sets, structured, weights
from zoo.case import Case

ZOO: dict[str, Case] = {
    name: case
    for theme in (dense, weights, convolutions, recurrent, attention, sets, structured)
    for name, case in theme.CASES.items()
}
