from django import forms
from django.http import HttpRequest, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from example_project.shop import checkout
from example_project.shop.models import Order


class CheckoutForm(forms.ModelForm):  # type: ignore[type-arg]
    class Meta:
        model = Order
        fields = ["number", "customer", "address", "total"]


@csrf_exempt  # It uses no session, so `curl` can call it.
@require_POST
def check_out(request: HttpRequest) -> JsonResponse:
    """Place an order and pay for it. The response's X-Request-ID finds all that follows."""
    form = CheckoutForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = checkout.place_order(**form.cleaned_data)
    checkout.receive_payment(f"pay-{order.number}", order.number, order.total)
    return JsonResponse({"order": order.number}, status=201)
