from django.db import migrations, models

import example_project.webhooks.models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Endpoint",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("customer", models.CharField(max_length=100)),
                ("url", models.URLField()),
                (
                    "secret",
                    models.CharField(
                        default=example_project.webhooks.models.new_secret, max_length=64
                    ),
                ),
            ],
        ),
    ]
