"""The refusal of a memory limit."""

from placedc.errors import CompileError
from placedc.formatting import size_text


class TooLittleMemory(CompileError):
    def __init__(self, limit: int, least: int) -> None:
        super().__init__(limit, least)
        self.limit, self.least = limit, least

    def __str__(self) -> str:
        return (
            f"the search finds no layout that keeps each rank within the memory limit of {size_text(self.limit)}: "
            f"the least that would do is {size_text(self.least)} ({self.least} bytes)"
        )
