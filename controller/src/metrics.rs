use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};
use spread_shared::cluster::{Error, Result};

type Labels = [(&'static str, &'static str); 2];
type Counted = Family<[(&'static str, &'static str); 1], Counter>;

#[derive(Clone, Default)]
pub struct Metrics {
    writes: Family<Labels, Counter>,
    pub(crate) dropped_events: Counter,
    pub(crate) reconciles: Counter,
    pub(crate) extension_reconciles: Counted,
    pub(crate) hook_calls: Counted,
    pub(crate) drains: Counted,
    pub(crate) evacuations: Counted,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::register_writes(registry);
        let reconciles = metrics.reconciles.clone();
        registry.register("reconciles", "Reconciles of a WorkloadSpread", reconciles);
        metrics
    }

    /// For a process that serves no spreads, and must not pass for one that does.
    pub(crate) fn register_writes(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "controller_writes",
            "Writes to the cluster, whose outcome is ok, conflict or failed",
            metrics.writes.clone(),
        );
        let dropped = metrics.dropped_events.clone();
        registry.register("dropped_events", "Events that were not recorded, because 4,096 were waiting or the API server refused them", dropped);
        metrics
    }

    pub(crate) fn register_extensions(&self, registry: &mut Registry) {
        let Self { extension_reconciles: reconciles, hook_calls, drains, evacuations, .. } =
            self.clone();
        registry.register(
            "extension_reconciles",
            "Reconciles of SpreadPolicies, Rebalancers, grids and ConfigSyncs",
            reconciles,
        );
        registry.register(
            "hook_calls",
            "Attempts at a hook's steps, whose outcome is ok, pending or failed",
            hook_calls,
        );
        registry.register(
            "drains",
            "Drains by a hook that have ended, with the outcome removed or withdrawn",
            drains,
        );
        // At zero too, or a rate would miss the first gap.
        for outcome in ["no_gap", "gap", "abandoned"] {
            drop(evacuations.get_or_create(&[("outcome", outcome)]));
        }
        registry.register(
            "evacuations",
            "Evacuations that have ended, with the outcome no_gap, gap or abandoned",
            evacuations,
        );
    }

    pub(crate) fn wrote<T>(&self, action: &'static str, result: &Result<T>) {
        let outcome = match result {
            Ok(_) => "ok",
            Err(Error::Conflict | Error::NotFound) => "conflict",
            Err(_) => "failed",
        };
        self.writes.get_or_create(&[("action", action), ("outcome", outcome)]).inc();
    }
}
