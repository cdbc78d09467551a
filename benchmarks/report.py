"""Turn the rounds into Markdown tables and a chart."""

import operator
import statistics
from html import escape

Rounds = dict[str, list[float]]

FIGURES = {
    "publish bare": "One-insert transaction, bare (ms)",
    "publish ours": "… with `publish` and a relay listening (ms)",
    "publish celery_outbox": "… with django-celery-outbox (ms)",
    "publish jaiminho_peer": "… with django-jaiminho (ms)",
    "relay bare": "Relay drain, bare Lua loop (events/s)",
    "relay ours": "… streams_app (events/s)",
    "relay aged": "… streams_app, 1,000,000 old rows (events/s)",
    "relay future": "… streams_app, 1,000,000 future events (events/s)",
    "relay celery_outbox": "… django-celery-outbox (events/s)",
    "consume bare": "One worker, bare loop (events/s)",
    "consume ours": "… streams_app (events/s)",
    "consume aged": "… streams_app, 1,000,000 old rows and 10× the backlog (events/s)",
    "consume batch": "… streams_app, `batch=500` (events/s)",
    "consume dramatiq_peer": "… Dramatiq (events/s)",
    "consume celery_peer": "… Celery (events/s)",
    "consume faststream_peer": "… FastStream (events/s)",
    "memory ours": "Worker's peak memory (MiB)",
    "memory aged": "… with 1,000,000 old rows and 10× the backlog (MiB)",
    "slow commits ours": "Slow commits, 8 threads, streams_app (events/s)",
    "slow commits dramatiq_peer": "… Dramatiq (events/s)",
    "scaling 1": "20 ms handlers, 100 keys, one worker (events/s)",
    "scaling 8": "… eight workers (events/s)",
    "cold key": "A cold key behind 4,000 events of a hot one, at 20 ms each, two workers (s)",
    "hot key redis 1": "Redis's CPU for 20,000 events of one key, one worker (s)",
    "hot key redis 4": "… four workers (s)",
    "cpu plain": "Worker's CPU for 10,000 events (s)",
    "cpu retry": "… when all are stored behind a retry first (s)",
    "beside hang": "A group's longest wait while another's handler hangs (s)",
    "beside crash": "… or kills its process (s)",
    "p50 bare": "Commit to handler, inline XADD, p50 (ms)",
    "p99 bare": "… p99 (ms)",
    "p50 ours": "Commit to handler, streams_app, p50 (ms)",
    "p99 ours": "… p99 (ms)",
    "idle cpu": "Idle worker with its relay (% of a core)",
    "idle queries": "… SQL statements a second",
    "idle commands": "… Redis commands a second, counting those inside scripts",
    "plain save": "`save()`, untracked (ms)",
    "tracked save": "… tracked (ms)",
    "plain update": "`update()` of 100,000 rows, untracked (s)",
    "tracked update": "… tracked (s)",
    "update memory": "… growth of peak memory when tracked (MiB)",
    "admin median": "Admin pages on large tables, the median page (s)",
    "admin slowest": "… the slowest page (s)",
}
_TESTS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}
TARGETS = [
    ("Publish, against the bare transaction", "publish ours", "publish bare", "≤", 2.0),
    ("Publish, against django-celery-outbox", "publish ours", "publish celery_outbox", "<", 1),
    ("Publish, against django-jaiminho", "publish ours", "publish jaiminho_peer", "<", 1),
    ("Relay, against django-celery-outbox", "relay ours", "relay celery_outbox", "≥", 20),
    ("Relay, against the bare Lua loop", "relay ours", "relay bare", "≥", 0.6),
    ("Relay, against the bare consumer loop", "relay ours", "consume bare", "≥", 10),
    ("Worker, against the bare loop", "consume ours", "consume bare", "≥", 0.85),
    ("Worker, against Dramatiq", "consume ours", "consume dramatiq_peer", "≥", 1.7),
    ("Worker, against Celery", "consume ours", "consume celery_peer", "≥", 3),
    ("Worker, against FastStream", "consume ours", "consume faststream_peer", "≥", 3),
    ("Batch handler, against Dramatiq", "consume batch", "consume dramatiq_peer", "≥", 12),
    ("Slow commits, against Dramatiq", "slow commits ours", "slow commits dramatiq_peer", ">", 1),
    ("Eight workers, against one", "scaling 8", "scaling 1", "≥", 7),
    ("A cold key behind a hot one, seconds", "cold key", None, "≤", 10),
    (
        "Redis's CPU on a hot key, four workers against one",
        "hot key redis 4",
        "hot key redis 1",
        "≤",
        3,
    ),
    ("CPU for stored events, against others", "cpu retry", "cpu plain", "≤", 2),
    ("Longest wait beside a hang, seconds", "beside hang", None, "≤", 2),
    ("Longest wait beside a crash, seconds", "beside crash", None, "≤", 2),
    ("Latency p50, against an inline XADD", "p50 ours", "p50 bare", "≤", 4),
    ("Worker on large tables, against empty ones", "consume aged", "consume ours", "≥", 0.8),
    ("Relay on large tables, against empty ones", "relay aged", "relay ours", "≥", 0.8),
    ("Memory on large tables, against empty ones", "memory aged", "memory ours", "≤", 1.1),
    ("Idle worker, % of a core", "idle cpu", None, "<", 1),
]
_PANELS = {
    "One worker, events a second": {
        "consume batch": "streams_app, batch=500",
        "consume bare": "bare loop",
        "consume ours": "streams_app",
        "consume dramatiq_peer": "Dramatiq",
        "consume faststream_peer": "FastStream",
        "consume celery_peer": "Celery",
    },
    "Relay, events a second": {
        "relay bare": "bare Lua loop",
        "relay ours": "streams_app",
        "relay celery_outbox": "django-celery-outbox",
    },
    "A transaction that publishes, milliseconds (less is better)": {
        "publish bare": "bare transaction",
        "publish ours": "streams_app",
        "publish celery_outbox": "django-celery-outbox",
        "publish jaiminho_peer": "django-jaiminho",
    },
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _spread(values: list[float]) -> str:
    return f"{number(statistics.median(values))} | {number(min(values))} to {number(max(values))}"


def tables(rounds: Rounds) -> str:
    """A ratio is taken within each round, and its median decides."""
    lines = ["| Ratio | Median | Range | Target | |", "|---|--:|--:|--:|---|"]
    for label, top, bottom, sign, target in TARGETS:
        if top in rounds and (bottom is None or bottom in rounds):
            divisors = rounds[bottom] if bottom else [1] * len(rounds[top])
            ratios = [a / b for a, b in zip(rounds[top], divisors, strict=True)]
            verdict = "met" if _TESTS[sign](statistics.median(ratios), target) else "**missed**"
            lines.append(f"| {label} | {_spread(ratios)} | {sign} {target:g} | {verdict} |")
    lines += ["", "| Figure | Median | Range |", "|---|--:|--:|"]
    lines += [
        f"| {label} | {_spread(rounds[name])} |"
        for name, label in FIGURES.items()
        if name in rounds
    ]
    return "\n".join(lines)


def chart(rounds: Rounds) -> str:
    parts, y = [], 4
    for title, bars in _PANELS.items():
        medians = {name: statistics.median(rounds[name]) for name in bars}
        y += 28
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{escape(title)}</text>')
        for name, label in bars.items():
            y += 24
            width = 440 * medians[name] / max(medians.values())
            colour = "#1f6f9f" if label.startswith("streams_app") else "#a9b0b7"
            parts += [
                f'<text x="180" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="190" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{196 + width:.1f}" y="{y}">{number(medians[name])}</text>',
            ]
        y += 10
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y + 10}" '
    head += 'font-family="sans-serif" font-size="13" fill="#222">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
