//! Every metric. None has an agent or a sandbox as a label, so their number does not grow with the fleet.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use opentelemetry::metrics::{AsyncInstrument, Counter, Gauge, Histogram};
use opentelemetry::{KeyValue, global};
use parking_lot::Mutex;
use sandgate_audit::DecisionRecord;
use sandgate_policies::{Severity, Verdict};

static JOBS_DUE: Mutex<BTreeMap<&str, Instant>> = Mutex::new(BTreeMap::new());

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let meter = global::meter("sandgate");
    let seconds = vec![0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0];
    let counter = |name: &'static str, about: &'static str| meter.u64_counter(name).with_description(about).build();
    let overdue = meter.f64_observable_gauge("sandgate.job.overdue.seconds");
    let report = |gauge: &dyn AsyncInstrument<f64>| {
        for (what, due) in JOBS_DUE.lock().iter() {
            gauge.observe(due.elapsed().as_secs_f64(), &[KeyValue::new("what", *what)]);
        }
    };
    overdue.with_description("Since a background job should next have succeeded").with_callback(report).build();
    Metrics {
        shortened: counter("sandgate.forward.shortened", "Records that the SIEM rejected, and got in short"),
        alerts: counter("sandgate.alerts", "Alerts raised, each group counted once"),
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
    shortened: Counter<u64>,
    alerts: Counter<u64>,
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

    pub fn alerted(&self, rule: &str, severity: Severity) {
        self.alerts.add(1, &[KeyValue::new("rule", rule.to_owned()), KeyValue::new("severity", severity.name())]);
    }

    pub fn shortened(&self) {
        self.shortened.add(1, &[]);
    }

    pub fn job_due(&self, what: &'static str, after: Duration) {
        JOBS_DUE.lock().insert(what, Instant::now() + after);
    }

    pub fn refreshed(&self, what: &'static str, fresh: bool) {
        self.stale.record(u64::from(!fresh), &[KeyValue::new("what", what)]);
    }
}
