"""The selling side, which never touches the database."""

from pathlib import Path

from redis import Redis

from example_project.flashsale.streams import purchases

_BUY = (Path(__file__).parent / "buy.lua").read_text()


def open_sale(redis: Redis, item: str, stock: int) -> None:
    redis.set(f"{{sale}}:stock:{item}", stock)


def buy(redis: Redis, item: str, buyer: str) -> str:
    """Return "bought", "already bought" or "sold out"."""
    keys = [f"{{sale}}:stock:{item}", f"{{sale}}:buyers:{item}", purchases.name]
    return bytes(redis.register_script(_BUY)(keys, [item, buyer])).decode()
