//! A subscriber for the events of the feature `tracing`.

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Calls `report` for each event whose target starts with `target`.
pub fn subscriber(target: &'static str, report: impl Fn(&Event<'_>) + Send + Sync + 'static) -> impl Subscriber {
    Reporter(target, report)
}

struct Reporter<F>(&'static str, F);

impl<F: Fn(&Event<'_>) + 'static> Subscriber for Reporter<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        self.1(event);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
