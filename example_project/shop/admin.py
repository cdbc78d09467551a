from django.contrib import admin

from example_project.shop.models import LoyaltyPoints, Order, Payment, Shipment

admin.site.register(Order, list_display=["number", "customer", "status", "total"])
admin.site.register(Payment, list_display=["order_number", "amount"])
admin.site.register(Shipment, list_display=["order_number", "address"])
admin.site.register(LoyaltyPoints, list_display=["customer", "points"])
