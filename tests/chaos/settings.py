import json
import os

SECRET_KEY = "for tests only"
INSTALLED_APPS = ["streams_app", "tests.ledger", "tests.chaos"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
globals().update(json.loads(os.environ["CHAOS_SETTINGS"]))
