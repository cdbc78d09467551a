from collections import Counter

from example_project.documents.models import Document
from streams_app import Event, Stream

documents = Stream("documents")
documents.track(Document, fields=["id", "status"])


def analyse(text: str) -> str:
    """Stands in for minutes of work."""
    words = Counter(text.lower().split())
    if not words:
        raise ValueError("The document has no words.")
    return f"{words.total()} words; the commonest is {words.most_common(1)[0][0]!r}"


def mark_failed(event: Event, error: Exception) -> None:
    Document.objects.filter(id=event.data["id"]).update(status="failed", result=str(error))


@documents.handler(
    "document.created",
    group="analysis",
    atomic=False,
    timeout=1800,
    max_attempts=2,
    on_dead=mark_failed,
)
def analyse_document(event: Event) -> None:
    # This may run more than once, so a finished document is left alone, like a deleted one.
    unfinished = Document.objects.filter(id=event.data["id"]).exclude(status="completed")
    document = unfinished.first()
    if document is None:
        return
    unfinished.update(status="processing")
    unfinished.update(status="completed", result=analyse(document.text))
