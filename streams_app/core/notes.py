"""What Redis remembers of the database behind a group.

The note is the name of a consumer in the group. It is therefore saved, replicated and lost together
with the group's position, and needs no Redis key, slot or permission of its own.
"""

from typing import NamedTuple


class Owner(NamedTuple):
    """A database. All but the token are short hashes."""

    token: str
    name: str
    system: str
    """The same for a server and its replicas."""
    address: str
    server: str
    """Changes with every restart or failover."""

    def is_same_database(self, other: "Owner") -> bool:
        """A copy has the token too, but another name, or another server at another address."""
        related = self.system == other.system or self.address == other.address
        return (self.token, self.name) == (other.token, other.name) and related


class RedisCheckpoint(NamedTuple):
    owner: Owner
    term: int
    """The number at the last rewind or change of server. An XACK from another term is refused."""
    number: int
    """The checkpoint that the group's acknowledgements rely on."""

    @classmethod
    def parse(cls, name: bytes | None) -> "RedisCheckpoint | None":
        if not name:
            return None
        _, owner, term, number = name.decode().strip("()").split()
        return cls(Owner(*owner.split(".")), int(term), int(number))

    def __str__(self) -> str:
        return f"(checkpoint {'.'.join(self.owner)} {self.term} {self.number})"
