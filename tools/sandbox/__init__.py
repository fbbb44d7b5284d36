"""The one sandbox for untrusted programs. ``docs/architecture.md`` says how it holds."""
