class ReadFromOther:
    """Sends every read to a database that never catches up."""

    def db_for_read(self, model, **hints):
        return "other" if model._meta.app_label == "streams_app" else "default"

    def db_for_write(self, model, **hints):
        return "default"

    def allow_migrate(self, db, app_label, **hints):
        return db == "default"
