"""The demo's tasks file."""

from typing import Literal

from pydantic import BaseModel, Field

from enrich_fleet import Fleet, Table

fleet = Fleet()
modules = Table("modules", key="name", columns=["name", "doc"])


class ModuleFacts(BaseModel):
    summary: str = Field(max_length=120)
    topic: Literal["text", "files", "network", "numbers", "data structures", "time", "programs"]


fleet.llm_task(
    "describe-module",
    source=modules,
    system="You describe Python modules in JSON. The summary is one short sentence.",
    prompt="Documentation of the module {name}:\n\n{doc}\n\nWhat does the module {name} do?",
    output=ModuleFacts,
    max_input_chars=500,
)
