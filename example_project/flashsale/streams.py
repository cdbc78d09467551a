from example_project.flashsale.models import SaleOrder
from streams_app import Event, Stream

# The braces put the stream in the same Cluster slot as the sale's other keys.
purchases = Stream("{sale}:purchases", business_id_field="purchase")


@purchases.handler("*", group="sale-orders")
def create_order(event: Event) -> None:
    SaleOrder.objects.create(item=event.data["item"], buyer=event.data["buyer"])
