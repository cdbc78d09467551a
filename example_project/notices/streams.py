import logging

from django.conf import settings
from django.core.cache import cache

from example_project.notices.models import PaymentNotice
from streams_app import Event, Stream

logger = logging.getLogger(__name__)

payments = Stream("order_stream", type_field="action", business_id_field="order_id")


@payments.handler("pay_success", group="notices")
def record_notice(event: Event) -> None:
    PaymentNotice.objects.create(order_id=event.business_id, amount=event.data["amount"])


announcements = Stream("announcements")
this_instance = f"instance-{settings.INSTANCE}"
announcements.group(this_instance, start="new")


@announcements.handler("prices.changed", group=this_instance)
def forget_prices(event: Event) -> None:
    cache.delete("prices")
    logger.warning("%s dropped its cached prices", this_instance)
