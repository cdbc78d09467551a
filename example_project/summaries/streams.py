import httpx
from django.conf import settings

from example_project.summaries.models import Ticket
from streams_app import Event, Snooze, Stream, arelease_connection

CONCURRENCY = 500
tickets = Stream("tickets")
tickets.track(Ticket, fields=["id"])
tickets.group("summaries", concurrency=CONCURRENCY)
client = httpx.AsyncClient(
    timeout=None, trust_env=False, limits=httpx.Limits(max_connections=CONCURRENCY)
)


@tickets.handler("ticket.created", group="summaries", atomic=False, timeout=120)
async def summarise(event: Event) -> None:
    # This may run more than once, and a finished ticket should not be paid for again.
    unfinished = Ticket.objects.filter(id=event.data["id"], summary="")
    ticket = await unfinished.afirst()
    if ticket is None:
        return
    await arelease_connection()
    response = await client.post(settings.LANGUAGE_MODEL_URL, json={"prompt": ticket.text})
    if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
        raise Snooze(after=response.json()["retry_after"])
    await unfinished.aupdate(summary=response.raise_for_status().json()["text"])
