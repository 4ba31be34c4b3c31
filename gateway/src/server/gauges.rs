//! The gauges that are read off the gateway when metrics are collected.

use std::sync::Arc;

use opentelemetry::global;

use crate::pipeline::Gateway;

pub fn observe(gateway: &Arc<Gateway>) {
    let meter = global::meter("sandgate");
    let gauge = |name: &'static str, about: &'static str, read: fn(&Gateway) -> f64| {
        let gateway = Arc::downgrade(gateway);
        let builder = meter.f64_observable_gauge(name).with_description(about);
        builder
            .with_callback(move |gauge| {
                if let Some(gateway) = gateway.upgrade() {
                    gauge.observe(read(&gateway), &[]);
                }
            })
            .build();
    };
    gauge("sandgate.calls.open", "Calls and connections under way", |gateway| gateway.open_calls() as f64);
    gauge("sandgate.audit.up", "0 while records cannot be stored", |gateway| {
        f64::from(!gateway.records.audit.is_down())
    });
    gauge("sandgate.registry.age.seconds", "Since the registry was last read", |gateway| {
        gateway.records.registry.staleness().as_secs_f64()
    });
    gauge("sandgate.sandboxes.live", "Live sandboxes, across all replicas", |gateway| {
        gateway.records.registry.live_sandboxes().len() as f64
    });
    gauge("sandgate.sandboxes.too_wide", "Sandboxes whose firewall allows more than policy", |gateway| {
        gateway.records.registry.live_sandboxes().iter().filter(|sandbox| sandbox.details.too_wide.is_some()).count()
            as f64
    });
}
