import json
from urllib.request import ProxyHandler, Request, build_opener

from django.conf import settings

from streams_app import Event, Stream

parcels = Stream("parcels")
_carrier = build_opener(ProxyHandler({}))


# The attempts last about seven seconds, to show that an outage uses hardly any of them.
@parcels.handler("parcel.scanned", group="tracking", rate="5/s", max_attempts=4, backoff=(1, 2, 4))
def tell_the_carrier(event: Event) -> None:
    body = json.dumps({"parcel": event.key, **event.data}).encode()
    # This call may be repeated, so the carrier gets a key by which to know it.
    request = Request(settings.CARRIER_URL, body, {"Idempotency-Key": event.business_id})
    _carrier.open(request, timeout=10).close()
