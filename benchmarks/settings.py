import json
import os

_given = json.loads(os.environ["BENCH"])

SECRET_KEY = "for benchmarks only"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
# Without persistent connections Celery reconnects for every task.
DATABASES = {"default": {**_given["database"], "CONN_MAX_AGE": None}}
INSTALLED_APPS = ["benchmarks", *_given["apps"]]
REDIS_URL = _given["redis"]
HANDLER = _given.get("handler", "plain")
AT_ONCE = _given.get("at_once", 1000)
STREAMS = {
    "REDIS_URL": REDIS_URL,
    "MIDDLEWARE": ["benchmarks.streams.Timing"] if HANDLER == "middleware" else [],
}
if HANDLER == "soak":
    STREAMS |= dict.fromkeys(["KEEP_OUTBOX", "KEEP_PROCESSED", "KEEP_BUSINESS_IDS"], 120)
if "tasks" in _given:
    TASKS = _given["tasks"]

CELERY_OUTBOX_APP = "benchmarks.contenders.celery_outbox.app"
JAIMINHO_CONFIG = {"PUBLISH_STRATEGY": "keep-order"}

if "django.contrib.admin" in INSTALLED_APPS:
    from example_project.settings import MIDDLEWARE, STATIC_URL, TEMPLATES  # noqa: F401

    ROOT_URLCONF = "benchmarks.urls"
    ALLOWED_HOSTS = ["testserver"]
