"""Compare what the database finally holds with what took effect, using none of the app's code."""

from collections import Counter

# The label on each group's effects, and the name that it was first declared with.
GROUPS = {"single": "single-1", "batched": "batched", "once": "once"}


def check(database, pending, audit):
    """Return the count of each kind of violation. `audit` is the report of `stream_audit`."""
    rows = database.execute("SELECT token, poison, pays FROM chaos_committed").fetchall()
    committed = {token for token, *_ in rows}
    found = Counter()
    for group, stored_name in GROUPS.items():
        poison = {token for token, is_poison, _ in rows if is_poison and group != "once"}
        owed = {token for token, _, pays in rows if pays or group != "once"} - poison
        query = 'SELECT token, key, seq FROM chaos_effect WHERE "group" = %s ORDER BY id'
        seen, highest = set(), {}
        for token, key, seq in database.execute(query, [group]):
            found["doubled"] += token in seen
            found["out of order"] += token not in seen and seq < highest.get(key, 0)
            found["from rolled-back transactions"] += token not in committed
            seen.add(token)
            highest[key] = max(seq, highest.get(key, 0))
        query = 'SELECT business_id, state FROM streams_app_failedevent WHERE "group" = %s'
        dead = [token for token, state in database.execute(query, [stored_name]) if state == "dead"]
        # An event whose transaction a restore has undone deserves to be a dead letter.
        dead = [token for token in dead if token in committed]
        lost = (owed - seen) | (poison - set(dead))
        found["lost"] += len(lost)
        found["undeserved dead letters"] += len(dead) - len(set(dead) & poison)
        report = next(one for one in audit["groups"] if one["group"].startswith(group))
        found["audit disagreements"] += _disagreement(database, report, group, seen, lost, dead)
    found["left in the PEL"] = pending
    return dict(found)


def signalled_twice(notes):
    """Without a restore, that means that the first signal told of a commit that was then lost."""
    lines = notes.read_text().splitlines()
    return len(lines) - len(set(lines))


def _disagreement(database, report, group, seen, lost, dead):
    """The audit counts outbox rows, and a fact may have several."""
    types = ["paid", "settled"] if group == "once" else ["posted"]
    query = "SELECT count(*) FROM streams_app_outboxevent "
    query += "WHERE type = ANY(%s) AND business_id = ANY(%s)"
    (lost_rows,) = database.execute(query, [types, list(lost)]).fetchone()
    expected = {"applied": len(seen), "dead": len(dead), "holes": lost_rows}
    if group == "once":  # Today's release may skip the type that an earlier one applied.
        del expected["applied"]
    return sum(abs(report[kind] - count) for kind, count in expected.items())
