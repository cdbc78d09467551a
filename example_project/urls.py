from django.contrib import admin
from django.urls import path
from django.views.generic import RedirectView

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:streams_app_overview_changelist")),
    path("admin/", admin.site.urls),
]
