"""What /metrics shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("bert_requests", "Ended.", ["route", "status"], registry=own)
        self.seconds = Histogram("bert_request_seconds", "To the answer.", ["route"], registry=own)
        self.accepted = Gauge("bert_accepted_requests", "Waiting or running.", registry=own)
        self.batch_texts = Histogram(
            "bert_batch_texts", "Computed together.", buckets=[2**n for n in range(9)], registry=own
        )
