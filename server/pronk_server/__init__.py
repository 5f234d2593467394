"""The `pronk` command and its OpenAI-compatible HTTP server."""
