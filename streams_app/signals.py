"""Django signals. The sender is always the stream's name. A receiver's error is only logged."""

from django.dispatch import Signal

# One for each outcome, after it has committed. Arguments: group, event, error, duration.
event_processed = Signal()
event_duplicate = Signal()
event_skipped = Signal()
event_queued = Signal()
event_retrying = Signal()
event_dead = Signal()

# From the relay. Argument: count.
events_sent = Signal()
loss_detected = Signal()
