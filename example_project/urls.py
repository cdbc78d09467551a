from django.contrib import admin
from django.urls import path
from django.views.generic import RedirectView

from example_project.shop import views

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:streams_app_overview_changelist")),
    path("checkout/", views.check_out),
    path("admin/", admin.site.urls),
]
