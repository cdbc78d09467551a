"""Ship when both the payment and the stock have arrived. Otherwise undo whichever has."""

from datetime import timedelta

from example_project.fulfilment.models import Fulfilment
from streams_app import Event, Stream

fulfilment = Stream("fulfilment")
STEPS = {"payment.taken": "paid", "stock.reserved": "reserved"}
UNDO = {"paid": "payment.refund", "reserved": "stock.release"}


def begin(order: str) -> None:
    fulfilment.publish("order.expired", {}, business_id=order, delay=timedelta(hours=1))


@fulfilment.handler(*STEPS, group="fulfilment")
def note_step(event: Event) -> None:
    progress, _ = Fulfilment.objects.get_or_create(order=event.key)
    setattr(progress, STEPS[event.type], True)
    if progress.state == "given up":
        fulfilment.publish(UNDO[STEPS[event.type]], {}, business_id=event.key)
    elif progress.paid and progress.reserved:
        progress.state = "shipping"
        fulfilment.publish("order.ship", {}, business_id=event.key)
    progress.save()


@fulfilment.handler("payment.failed", "stock.missing", "order.expired", group="fulfilment")
def give_up(event: Event) -> None:
    progress, _ = Fulfilment.objects.get_or_create(order=event.key)
    if progress.state == "waiting":
        progress.state = "given up"
        progress.save()
        for step, undo in UNDO.items():
            if getattr(progress, step):
                fulfilment.publish(undo, {}, business_id=event.key)
