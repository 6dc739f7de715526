"""Logs on stderr: readable on a terminal, one JSON object per line elsewhere."""

import logging
import sys
from typing import TYPE_CHECKING, Any, cast

from enrich_fleet.text import redact

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger


class _OnFirstUse:
    """Importing structlog takes a tenth of a second, and most commands never log."""

    def __getattr__(self, name: str) -> Any:
        import structlog

        return getattr(structlog.get_logger("enrich"), name)


log = cast("BoundLogger", _OnFirstUse())


def configure_logs(service: str) -> None:
    import structlog

    terminal = sys.stderr.isatty()

    def prepare(_logger: Any, _level: str, event: Any) -> Any:
        return {"service": service} | {key: redact(v) if isinstance(v, str) else v for key, v in event.items()}

    renderer = structlog.dev.ConsoleRenderer() if terminal else structlog.processors.JSONRenderer()
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[
                structlog.stdlib.add_log_level,
                structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
                # As plain text: a rich traceback would print local variables, URLs among them.
                structlog.processors.format_exc_info,
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                prepare,
                renderer,
            ]
        )
    )
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    # These report every lost connection with a traceback; we report it once, in a line.
    for chatty in ("aiormq", "aio_pika", "httpx", "httpx2", "huggingface_hub"):
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
