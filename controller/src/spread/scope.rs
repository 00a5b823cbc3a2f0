//! What one reconcile of a spread works with.

use std::{sync::Arc, time::Duration};

use spread_core::{
    clock::Clock,
    condition::Verdict,
    event::Event,
    objects::Pod,
    placement::TargetView,
    spread::{Layout, Spread},
};
use spread_shared::cluster::{Error, Result};

use crate::{context::Context, runtime::Request};

/// A second spread for a target takes over this soon after the first is gone.
const RIVAL_RECHECK: Duration = Duration::from_secs(10);

/// The spread as it was when the reconcile began.
#[derive(derive_more::Deref)]
pub struct Scope<'a> {
    pub context: &'a Context,
    #[deref(forward)]
    pub request: &'a Request,
    pub spread: &'a Spread,
    pub layout: &'a Layout,
}

impl Scope<'_> {
    pub fn view(&self) -> TargetView {
        self.context.view(&self.spread.id.namespace, self.layout)
    }

    pub fn subset_of(&self, pod: &Pod) -> Option<usize> {
        self.layout.subset_of(&self.spread.id.name, pod)
    }

    pub fn publish(&self, event: Event) {
        self.context.publish(self.spread, event);
    }

    /// The spread with its newest status. A new spec is a conflict, and starts the reconcile again.
    pub fn latest(&self) -> Result<Arc<Spread>> {
        let same_spec = |latest: &Arc<Spread>| {
            (&latest.uid, latest.generation) == (&self.spread.uid, self.spread.generation)
        };
        self.context.spreads().get(&self.spread.id).filter(same_spec).ok_or(Error::Conflict)
    }

    /// The target's pods as the API server has them now.
    pub async fn live_pods(&self) -> Result<Vec<Pod>> {
        let cluster = self.context.cluster();
        match cluster.workload(&self.spread.id.namespace, &self.layout.target).await? {
            Some(target) => cluster.pods(&target).await,
            None => Ok(Vec::new()),
        }
    }
}

/// The policy to count by, or why there is none. `None` while its namespace or kinds are being listed.
pub fn usable<'a>(
    context: &Context,
    spread: &'a Spread,
    request: &Request,
) -> Result<Option<&'a Layout>, Verdict> {
    let idle = |reason, why: &str| {
        Verdict::no(reason, format!("No pod is placed until this is fixed: {why}"))
    };
    let layout = spread.layout.as_ref().map_err(|why| idle("InvalidSpec", why))?;
    let is_allowed = context.cluster().allow_list().check(&layout.target.kind);
    is_allowed.map_err(|why| idle("KindNotAllowed", &why))?;
    let first = context.spreads().targeting(&spread.id.namespace, &layout.target);
    if let Some(rival) = first.filter(|first| first.id != spread.id) {
        request.requeue_in(RIVAL_RECHECK);
        if layout.origin.is_some() {
            // Its policy is about to remove it.
            return Ok(None);
        }
        let name = &rival.id.name;
        let why = format!("WorkloadSpread {name:?} has the same target; delete one of the two");
        return Err(idle("DuplicateTarget", &why));
    }
    let (kinds, store) = (context.kinds_to_watch(&layout.target.kind), context.store.read());
    if let Some(why) = kinds.iter().find_map(|kind| store.unreadable.get(kind)) {
        let why = format!("Grant the right to read it, as the chart's customWorkloads does: {why}");
        return Err(Verdict::no("TargetUnreadable", why));
    }
    let is_known =
        store.has_all_in(&spread.id.namespace) && kinds.iter().all(|kind| store.has_listed(kind));
    Ok(is_known.then_some(layout))
}
