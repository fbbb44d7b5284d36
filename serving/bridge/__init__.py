"""A Responses endpoint in front of the replica pool. ``docs/bridge.md`` describes it."""
