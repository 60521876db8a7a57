"""What a run says about its own health."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """A sign of trouble. `code` is stable; `steps` is when it arose (in a search, evaluations)."""

    code: str
    evidence: str
    cause: str
    advice: str
    steps: int = 0

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.cause} {self.advice}"

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"
