"""What the checks report."""

from typing import Literal

from pydantic import BaseModel, computed_field


class Finding(BaseModel):
    subject: str
    level: Literal["ok", "warning", "problem"]
    found: str
    action: str | None = None
    """What to do about a warning or a problem."""


class Checkup(BaseModel):
    findings: list[Finding]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def healthy(self) -> bool:
        return all(finding.level != "problem" for finding in self.findings)


def ok(subject: str, found: str) -> Finding:
    return Finding(subject=subject, level="ok", found=found)


def warning(subject: str, found: str, action: str) -> Finding:
    return Finding(subject=subject, level="warning", found=found, action=action)


def problem(subject: str, found: str, action: str) -> Finding:
    return Finding(subject=subject, level="problem", found=found, action=action)
