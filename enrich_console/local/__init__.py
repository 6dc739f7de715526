"""Real RabbitMQ, Postgres and Ollama on loopback, with no Docker and no root."""
