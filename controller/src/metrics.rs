use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use spread_shared::cluster::Error;

type Labels = [(&'static str, &'static str); 2];

#[derive(Clone, Default)]
pub struct Metrics {
    writes: Family<Labels, Counter>,
    pub(crate) reconciles: Counter,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::register_writes(registry);
        registry.register("reconciles", "Passes over a WorkloadSpread", metrics.reconciles.clone());
        metrics
    }

    /// For a process that serves no spreads, and must not pass for one that does.
    pub(crate) fn register_writes(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register("controller_writes", "Writes to the cluster", metrics.writes.clone());
        metrics
    }

    pub(crate) fn wrote<T>(&self, action: &'static str, result: &Result<T, Error>) {
        let outcome = match result {
            Ok(_) => "ok",
            Err(Error::Conflict | Error::NotFound) => "conflict",
            Err(_) => "failed",
        };
        self.writes.get_or_create(&[("action", action), ("outcome", outcome)]).inc();
    }
}
