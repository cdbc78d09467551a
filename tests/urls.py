from django.contrib import admin
from django.urls import path

from streams_app.admin import register

ops_site = admin.AdminSite(name="ops")
ops_site.site_header = "Night shift"
register(ops_site)

urlpatterns = [path("admin/", admin.site.urls), path("ops/", ops_site.urls)]
