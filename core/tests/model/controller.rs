//! The controller: the real [`Expiry`] and [`reconcile::step`], on a cache of pods that lags.
//!
//! It always reads the stored spread. With an older one its write would conflict, which is the same as
//! not reconciling.

use std::{
    sync::{Arc, LazyLock},
    time::Instant,
};

use jiff::Timestamp;
use serde_json::Value;
use spread_core::{
    api::WorkloadSpreadStatus,
    clock::Clock,
    ledger::Expiry,
    objects::Nodes,
    placement::{KnownBarriers, TargetView, TemplateFit, UnplacedPod},
    reconcile::{self, CheckedTarget, Memory, Observed, fresh},
    spread::Spread,
    timers::NODE_WAIT,
};

use crate::{
    cluster::{self, Create, OwnerStatus},
    memo::{Hashed, Memo},
};

#[derive(Clone, Debug, Hash, PartialEq)]
pub struct Controller {
    expiry: Hashed<Expiry>,
    /// The pods that its watch has reported, running or deleted. Every other create shows as failed.
    cached: Vec<Create>,
}

struct Frozen(Instant);

impl Clock for Frozen {
    fn instant(&self) -> Instant {
        self.0
    }

    fn requeue_at(&self, _: Instant) {}
}

/// As much of the creates as the API server has stored.
pub fn stored(creates: &[Create]) -> Vec<Create> {
    let hide = |create: &Create| if create.is_under_way() { Create::Failed } else { *create };
    let mut stored = Vec::from_iter(creates.iter().map(hide));
    while stored.pop_if(|last| *last == Create::Failed).is_some() {}
    stored
}

impl Controller {
    pub fn start(creates: &[Create]) -> Self {
        Self { expiry: Hashed::new(Expiry::default()), cached: stored(creates) }
    }

    pub fn watch_pods(&mut self, creates: &[Create], stalls: u8) {
        static NOTED: LazyLock<Memo<Hashed<Expiry>>> = LazyLock::new(Memo::default);
        let before = std::mem::replace(&mut self.cached, stored(creates));
        for (number, create) in self.cached.iter().enumerate() {
            if *create == Create::Deleted && before.get(number) != Some(create) {
                self.expiry = NOTED.get((&self.expiry, number, stalls), || {
                    let mut expiry = Expiry::clone(&self.expiry);
                    expiry.note_departed(
                        [number.to_string()].into(),
                        &Frozen(cluster::instant(stalls)),
                    );
                    Hashed::new(expiry)
                });
            }
        }
    }

    /// Returns the status to write, if it differs from the stored one.
    pub fn reconcile(
        &mut self,
        spread: &Hashed<Spread>,
        creates: &[Create],
        stalls: u8,
    ) -> Option<Hashed<WorkloadSpreadStatus>> {
        type Outcome = (Hashed<Expiry>, Option<Hashed<WorkloadSpreadStatus>>);
        static OUTCOMES: LazyLock<Memo<Outcome>> = LazyLock::new(Memo::default);
        let live = stored(creates);
        let status;
        (self.expiry, status) = OUTCOMES.get((&*self, spread, &live, stalls), || {
            let mut expiry = Expiry::clone(&self.expiry);
            let status =
                self.recount(&mut expiry, spread, &live, &Frozen(cluster::instant(stalls)));
            (Hashed::new(expiry), (status != spread.status).then(|| Hashed::new(status)))
        });
        status
    }

    fn recount(
        &self,
        expiry: &mut Expiry,
        spread: &Spread,
        live: &[Create],
        clock: &Frozen,
    ) -> WorkloadSpreadStatus {
        let (layout, live) = (&**spread.in_force().unwrap(), cluster::pods(live));
        let view = &TargetView {
            target: Some(cluster::deployment().into()),
            owners: vec![OwnerStatus::default().workload().into()],
            pods: cluster::pods(&self.cached).into_iter().map(Arc::new).collect(),
        };
        let mut expired = expiry.find(&spread.status, view, clock);
        expiry.confirm(&mut expired, live.iter().chain(view.pods()), clock);
        let template = TemplateFit::new(layout, &Value::Null, UnplacedPod::new(&Value::Null), &[]);
        let target = &CheckedTarget { suits: None, declared: None, template: template.into() };
        let observed = Observed {
            spread,
            layout,
            view,
            nodes: &Nodes::default(),
            target,
            barriers: &KnownBarriers { of_template: &target.template.barriers, of_pods: [].into() },
            adopting: &[].into(),
            void: &expiry.void(&expired),
            has_every_pod: spread.is_counted()
                || fresh::owners_of_unseen_pods(spread, layout, view, &live).is_empty(),
            may_settle: false,
            reach: &Default::default(),
            obstacle: None,
            refusal: None,
            refused: &[].into(),
            has_futile_evictions: false,
            lessons: &Default::default(),
            node_wait: NODE_WAIT,
        };
        let (_, plan) = reconcile::step(&Memory::default(), &observed, Timestamp::UNIX_EPOCH);
        expiry.settle(&plan.status, clock);
        plan.status.pruned()
    }
}
