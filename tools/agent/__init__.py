"""Running an outside agent. ``docs/agent.md`` says what confines it."""
