from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Fulfilment",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("order", models.CharField(max_length=32, unique=True)),
                ("paid", models.BooleanField(default=False)),
                ("reserved", models.BooleanField(default=False)),
                ("state", models.CharField(default="waiting", max_length=9)),
            ],
        ),
    ]
