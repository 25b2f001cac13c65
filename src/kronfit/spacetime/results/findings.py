"""What a check of a fit returns."""

from typing import NamedTuple


class Finding(NamedTuple):
    name: str
    ok: bool
    message: str


class Checks(tuple[Finding, ...]):
    """True when every finding is fine."""

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self if not finding.ok]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(f"{'ok  ' if f.ok else 'FAIL'} {f.name}: {f.message}" for f in self)
