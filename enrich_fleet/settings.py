"""Settings, read from the environment and checked once at start."""

import difflib
import os
import random
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

import orjson
from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from enrich_fleet.errors import EnrichError
from enrich_fleet.home import local_urls
from enrich_fleet.text import remember_secret

_DAY = 86_400
_SECRETS = (
    *("database_url", "amqp_url", "rabbitmq_management_url"),
    *("llm_url", "llm_api_key", "llm_headers", "console_token"),
)
_HOST = r"(?:\[[0-9a-fA-F:.]+\]|[\w.%-]*)(?::\d{1,5})?"
_URL = re.compile(
    rf"(?P<scheme>[a-z]+)://(?P<user>[^:@/?#]*(?::(?P<password>[^@/?#]*))?@)?"
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)(?P<rest>(?:/[^@?#\s]*)?(?:\?\S*)?)"
)
_SCHEMES = {
    "database_url": ("postgresql", "postgres"),
    "amqp_url": ("amqp", "amqps"),
    "rabbitmq_management_url": ("http", "https"),
    "llm_url": ("http", "https"),
}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_ignore_empty=True, str_strip_whitespace=True, allow_inf_nan=False)

    enrich_app: str | None = None
    enrich_release: str | None = None
    database_url: SecretStr | None = None
    amqp_url: SecretStr | None = None
    rabbitmq_management_url: SecretStr | None = None
    llm_url: SecretStr | None = None
    llm_api_key: SecretStr | None = None
    llm_model: str | None = None
    embed_model: str | None = None
    llm_headers: Annotated[dict[str, str], NoDecode] = Field(
        default={"x-gpumon-task": "{task}", "x-gpumon-lane": "{lane}"}, repr=False
    )
    prefetch: int = Field(default=16, ge=1, le=10_000)
    llm_max_in_flight: int = Field(default=8, ge=1, le=100_000)
    llm_timeout_s: float = Field(default=120, ge=0.01, le=_DAY)
    max_attempts: int = Field(default=5, ge=1, le=1000)
    backoff_base_s: float = Field(default=30, ge=0, le=_DAY)
    backoff_max_s: float = Field(default=900, ge=0, le=30 * _DAY)
    dlq_max_replays: int = Field(default=3, ge=0, le=1000)
    sweep: bool = True
    sweep_limit: int = Field(default=5000, ge=1, le=10_000_000)
    sweep_interval_s: float = Field(default=30, ge=0.01, le=30 * _DAY)
    lease_s: float = Field(default=30, ge=0.5, le=3600)
    stop_grace_s: float = Field(default=130, ge=0, le=_DAY)
    history_days: float = Field(default=30, ge=0, le=36_500)
    metrics_port: int | None = Field(default=None, ge=1, le=65_535)
    kg_pool_memory_gen_cap: int | None = Field(default=None, ge=1, le=1_000_000)
    kg_pool_acquisition_floor: int | None = Field(default=None, ge=0, le=1_000_000)
    console_token: SecretStr | None = None

    @field_validator(*_SCHEMES)
    @classmethod
    def _check_url(cls, secret: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if secret is None:
            return None
        text, schemes = secret.get_secret_value().strip(), _SCHEMES[str(info.field_name)]
        for url in _split_urls(text):
            parts = _URL.fullmatch(url)
            # Drivers quote the pieces of a URL that they cannot parse, password included, so refuse it here.
            if not parts or parts["scheme"] not in schemes:
                raise ValueError(f"a URL that starts with {schemes[0]}://, with any @ / ? # in its password %-encoded")
            if any(int(port) > 65_535 for port in re.findall(r":(\d+)(?:,|$)", parts["hosts"])):
                raise ValueError("a URL with a port from 1 to 65535")
            remember_secret(parts["password"] or "")
            remember_secret(unquote(parts["password"] or ""))
        return SecretStr(text)

    @field_validator("llm_api_key", "console_token")
    @classmethod
    def _check_key(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is None:
            return None
        key = secret.get_secret_value().strip()
        remember_secret(key)
        if not (key.isascii() and key.isprintable()):
            raise ValueError("one line of ASCII")
        return SecretStr(key)

    @field_validator("llm_headers", mode="before")
    @classmethod
    def _check_headers(cls, value: Any) -> Any:
        wanted = ValueError('a JSON object of one-line ASCII headers, such as {"x-gpumon-task": "{task}"}')
        try:
            headers = orjson.loads(value) if isinstance(value, str) else value
            for name, text in headers.items():
                if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and text.isascii() and text.isprintable()):
                    raise wanted
                if re.search("auth|key|token|secret|cookie", name, re.IGNORECASE):
                    remember_secret(text)
        except (ValueError, AttributeError):
            raise wanted from None
        return headers

    def database(self) -> str:
        return self._or_local("database_url", "postgres")

    def brokers(self) -> list[str]:
        """One URL per broker node."""
        matches = [_URL.fullmatch(url) for url in _split_urls(self._or_local("amqp_url", "rabbitmq"))]
        return [
            f"{parts['scheme']}://{parts['user'] or ''}{host}{parts['rest']}"
            for parts in matches
            if parts
            for host in parts["hosts"].split(",")
        ]

    def _or_local(self, field: str, service: str) -> str:
        secret: SecretStr | None = getattr(self, field)
        url = secret.get_secret_value() if secret else local_urls(service).get(field.upper())
        if not url:
            raise EnrichError(f"{field.upper()} is not set. Set it, or run `enrich local start`.")
        return url

    def backoff(self, attempt: int) -> float:
        """Seconds to wait after a charged attempt. The jitter keeps rows that failed together from returning so."""
        return min(self.backoff_max_s, self.backoff_base_s * 2.0 ** min(attempt - 1, 60)) * random.uniform(1, 1.1)

    @property
    def heartbeat_s(self) -> float:
        return self.lease_s / 30

    @property
    def probe_s(self) -> float:
        return self.lease_s / 15

    def public(self) -> dict[str, Any]:
        """What `status` may show."""
        return self.model_dump(exclude=set(_SECRETS))


def _split_urls(text: str) -> list[str]:
    return re.split(r"\s*[,\s]\s*(?=amqps?://)", text)


def load_settings(**overrides: Any) -> Settings:
    in_files = [name for name in _SECRETS if os.environ.get(f"{name.upper()}_FILE") and name not in overrides]
    from_files: dict[str, Any] = {name: _read_secret(name.upper()) for name in in_files}
    try:
        return Settings(**from_files | overrides)
    except ValidationError as invalid:
        # `from None`: pydantic's own message quotes the value.
        raise EnrichError(" ".join(_explain(error) for error in invalid.errors())) from None


def secret(name: str) -> str | None:
    """An app's own secret, from the variable NAME or the file NAME_FILE. Logs and stored errors then hide it."""
    value = _read_secret(name) if os.environ.get(f"{name}_FILE") else os.environ.get(name, "").strip()
    remember_secret(value)
    return value or None


def _read_secret(name: str) -> str:
    if os.environ.get(name):
        raise EnrichError(f"Both {name} and {name}_FILE are set. Keep one.")
    try:
        return Path(os.environ[f"{name}_FILE"]).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise EnrichError(f"{name}_FILE cannot be read: {reason}.") from None


def _explain(error: Any) -> str:
    field = error["loc"][0]
    if field in _SECRETS:
        return f"{field.upper()} must be {error['msg'].removeprefix('Value error, ')}."
    info = Settings.model_fields[field]
    if info.annotation is bool:
        wanted = "0 or 1"
    else:
        low, high = info.metadata
        wanted = f"a {'' if info.annotation is float else 'whole '}number from {low.ge:,} to {high.le:,}"
    return f'{field.upper()} must be {wanted}, not "{error["input"]}".'


def likely_typos() -> list[str]:
    """Variables that are one slip away from an unset setting. They may belong to another program, so only warn."""
    names = [name.upper() for name in Settings.model_fields]
    unset = [name for name in names if name not in os.environ and f"{name}_FILE" not in os.environ]
    return [
        f'No setting "{variable}"; the closest is "{closest}".'
        for variable in os.environ
        if variable.upper().removesuffix("_FILE") not in names
        for closest in difflib.get_close_matches(variable, unset, n=1, cutoff=0.87)
    ]
