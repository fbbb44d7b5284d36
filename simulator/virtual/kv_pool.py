"""A virtual node's prefix cache: a tree of prompt pieces, kept by K3's rule for recurrent states."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

PREFILL_GRID = 64
DECODE_GRID = 256
"""A state is saved only at a multiple of these."""


class Piece(NamedTuple):
    name: bytes
    """A hash of this piece and of all that precedes it."""
    tokens: int


@dataclass
class _CachedPiece:
    tokens: int
    users: int = 0
    resumes_at: int = 0
    """The length of the prefix that its saved state stands for, or 0 without one."""


class Match(NamedTuple):
    cached_tokens: int
    hit: int
    """Pieces up to the last saved state."""
    seen: int
    """Pieces that an earlier prompt also had. The two branch there."""


class KvPool:
    def __init__(self) -> None:
        self.tokens = 0
        self.pinned = 0
        """Of ``tokens``, those that running requests use. A shared prefix counts once."""
        self._stored: dict[bytes, _CachedPiece] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()
        self._states: OrderedDict[bytes, None] = OrderedDict()
        """The pieces that have a saved state, least recently used first."""

    def match(self, prompt: Sequence[Piece]) -> Match:
        cached = hit = seen = 0
        for piece in prompt:
            if (stored := self._stored.get(piece.name)) is None:
                break
            seen += 1
            if stored.resumes_at:
                cached, hit = stored.resumes_at, seen
        return Match(cached, hit, seen)

    def unpinned(self, pieces: Sequence[Piece]) -> int:
        """What pinning these would add to ``pinned``."""
        return sum(p.tokens for p in pieces if p.name not in self._stored or not self._stored[p.name].users)

    def pin(self, pieces: Sequence[Piece]) -> None:
        for name, tokens in pieces:
            if name not in self._stored:
                self._stored[name] = _CachedPiece(tokens)
                self.tokens += tokens
            stored = self._stored[name]
            if not stored.users:
                self.pinned += stored.tokens
                self._idle.pop(name, None)
            stored.users += 1

    def unpin(self, pieces: Sequence[Piece]) -> None:
        # From the end, so that a piece is never evicted before those that follow it.
        for name, _ in reversed(pieces):
            stored = self._stored[name]
            stored.users -= 1
            if not stored.users:
                self.pinned -= stored.tokens
                self._idle[name] = None

    def save_state(self, prefix: Sequence[Piece], grid: int) -> None:
        if prefix:
            stored = self._stored[prefix[-1].name]
            stored.resumes_at = max(stored.resumes_at, sum(piece.tokens for piece in prefix) // grid * grid)
            if stored.resumes_at:
                self._states[prefix[-1].name] = None
                self.use_state(prefix)

    def use_state(self, prefix: Sequence[Piece]) -> None:
        """Only the state at its end counts as used, and not those before it."""
        if prefix:
            self._states.move_to_end(prefix[-1].name)

    def evict_to(self, tokens: float) -> None:
        while self.tokens > tokens and self._idle:
            name, _ = self._idle.popitem(last=False)
            self.tokens -= self._stored.pop(name).tokens
            self._states.pop(name, None)

    def evict_states_to(self, count: int, in_use: Collection[bytes]) -> None:
        """Tokens that have lost their state stay, and give no hit."""
        spare = (name for name in self._states if name not in in_use)
        for name in list(islice(spare, max(len(self._states) - count, 0))):
            del self._states[name]
            self._stored[name].resumes_at = 0
