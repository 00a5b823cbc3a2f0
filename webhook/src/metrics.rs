use std::time::Duration;

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::review::{Admitted, Outcome, Route};

type Labels = [(&'static str, &'static str); 2];

#[derive(Clone)]
pub struct Metrics {
    admissions: Family<Labels, Histogram, fn() -> Histogram>,
    pub(crate) batch_size: Histogram,
    pub(crate) conflicts: Counter,
    pub(crate) pod_lists: Counter,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self {
            // From 125 µs to 8 s, with a bound at 1 ms.
            admissions: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.000_125, 2.0, 17))
            }),
            batch_size: Histogram::new(exponential_buckets(1.0, 2.0, 10)),
            conflicts: Counter::default(),
            pod_lists: Counter::default(),
        };
        let Self { admissions, batch_size, conflicts, pod_lists } = metrics.clone();
        let help = "Time to answer a review. The outcome is placed, unplaced, reinvoked, unrelated, accepted, \
                    unchecked, refused, held for an eviction that must wait, or rejected for an HTTP error";
        registry.register("admission_duration_seconds", help, admissions);
        registry.register("batch_size", "Admissions decided together", batch_size);
        registry.register("batch_conflicts", "Batches decided again after a conflict", conflicts);
        let help = "Times that the ledger was checked against the pods";
        registry.register("pod_lists", help, pod_lists);
        metrics
    }

    pub(crate) fn answered(&self, route: Route, outcome: &Outcome, took: Duration) {
        let outcome = match outcome {
            Ok(Admitted::Unrelated(_)) => "unrelated",
            Ok(Admitted::Placed(_)) => "placed",
            Ok(Admitted::Unplaced(_)) => "unplaced",
            Ok(Admitted::Reinvoked(_)) => "reinvoked",
            Ok(Admitted::Accepted(_)) => "accepted",
            Ok(Admitted::Unchecked(_)) => "unchecked",
            Err(refusal) if refusal.is_deferral() => "held",
            Err(_) => "refused",
        };
        self.observe(route, outcome, took);
    }

    pub(crate) fn rejected(&self, route: Route, took: Duration) {
        self.observe(route, "rejected", took);
    }

    fn observe(&self, route: Route, outcome: &'static str, took: Duration) {
        let labels = [("path", route.path()), ("outcome", outcome)];
        self.admissions.get_or_create(&labels).observe(took.as_secs_f64());
    }
}
