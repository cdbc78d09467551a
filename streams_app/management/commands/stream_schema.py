import json
from typing import Any

from django.core.management.base import CommandParser

from streams_app.conf import get_settings
from streams_app.management.base import StreamsCommand
from streams_app.operations import schema


class Command(StreamsCommand):
    help = "Print an AsyncAPI 3 document of every stream, type and group, as JSON."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--title", help="Default: the SOURCE setting.")
        parser.add_argument("--api-version", default="1", help="The document's. Default: 1.")

    def prepare(self) -> None:
        """It reads only the code, so it runs with no database, as in a build."""

    def run(self, **options: Any) -> None:
        found = schema.document(options["title"] or get_settings().source, options["api_version"])
        self.stdout.write(json.dumps(found, indent=2))
