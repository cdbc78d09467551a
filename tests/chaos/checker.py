"""Compare what was committed with what took effect. This uses none of the app's code."""

from collections import Counter

GROUPS = ("single", "batched")


def check(database, pending):
    """Return the count of each kind of violation."""
    rows = database.execute("SELECT token, key, seq, poison FROM chaos_committed").fetchall()
    owed = {token for token, _, _, poison in rows if not poison}
    committed = {token for token, *_ in rows}
    found = Counter()
    for group in GROUPS:
        query = 'SELECT token, key, seq FROM chaos_effect WHERE "group" = %s ORDER BY id'
        seen, highest = set(), {}
        for token, key, seq in database.execute(query, [group]):
            found["doubled"] += token in seen
            found["out of order"] += token not in seen and seq < highest.get(key, 0)
            found["from rolled-back transactions"] += token not in committed
            seen.add(token)
            highest[key] = max(seq, highest.get(key, 0))
        query = 'SELECT business_id, state FROM streams_app_failedevent WHERE "group" = %s'
        dead = [token for token, state in database.execute(query, [group]) if state == "dead"]
        poison = committed - owed
        found["lost"] += len(owed - seen) + len(poison - set(dead))
        found["undeserved dead letters"] += len(dead) - len(set(dead) & poison)
    found["left in the PEL"] = pending
    return dict(found)
