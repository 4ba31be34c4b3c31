//! Every metric. None has an agent or a sandbox as a label, so their number does not grow with the fleet.

use std::sync::LazyLock;
use std::time::Duration;

use opentelemetry::metrics::{Counter, Gauge, Histogram};
use opentelemetry::{KeyValue, global};
use sandgate_audit::DecisionRecord;
use sandgate_policies::Verdict;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let meter = global::meter("sandgate");
    let seconds = vec![0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];
    let counter = |name: &'static str, about: &'static str| meter.u64_counter(name).with_description(about).build();
    Metrics {
        calls: counter("sandgate.calls", "Calls decided"),
        unenforced: counter("sandgate.calls.unenforced", "Calls with a refusal that was recorded and not enforced"),
        failures: counter("sandgate.call.failures", "Allowed calls that did not run to their end"),
        unauthenticated: counter("sandgate.unauthenticated", "Requests with no valid credential"),
        wait: meter
            .f64_histogram("sandgate.decision")
            .with_unit("s")
            .with_description("From a call's arrival to its durable record")
            .with_boundaries(seconds)
            .build(),
        ready: meter.u64_gauge("sandgate.pool.ready").with_description("Sandboxes that wait in a warm pool").build(),
        wanted: meter
            .u64_gauge("sandgate.pool.size")
            .with_description("Sandboxes that a warm pool should hold")
            .build(),
        stale: meter
            .u64_gauge("sandgate.refresh.failing")
            .with_description("1 while a file or secret cannot be reloaded")
            .build(),
    }
});

pub struct Metrics {
    calls: Counter<u64>,
    unenforced: Counter<u64>,
    failures: Counter<u64>,
    unauthenticated: Counter<u64>,
    wait: Histogram<f64>,
    ready: Gauge<u64>,
    wanted: Gauge<u64>,
    stale: Gauge<u64>,
}

impl Metrics {
    pub(super) fn decided(&self, record: &DecisionRecord) {
        let labels = |decision: Verdict| {
            let labels = [
                ("action", record.action.clone()),
                ("decision", decision.to_string()),
                ("provider", record.provider.clone()),
            ];
            labels.map(|(name, value)| KeyValue::new(name, value))
        };
        self.calls.add(1, &labels(record.decision));
        if let Some(would_be) = &record.would_be {
            self.unenforced.add(1, &labels(would_be.decision));
        }
    }

    pub(super) fn recorded(&self, wait: Duration) {
        self.wait.record(wait.as_secs_f64(), &[]);
    }

    pub(super) fn failed(&self, provider: &str) {
        self.failures.add(1, &[KeyValue::new("provider", provider.to_owned())]);
    }

    pub fn unauthenticated(&self) {
        self.unauthenticated.add(1, &[]);
    }

    pub fn pool(&self, name: &str, ready: usize, size: usize) {
        let labels = [KeyValue::new("pool", name.to_owned())];
        self.ready.record(ready as u64, &labels);
        self.wanted.record(size as u64, &labels);
    }

    pub fn refreshed(&self, what: &'static str, fresh: bool) {
        self.stale.record(u64::from(!fresh), &[KeyValue::new("what", what)]);
    }
}
