//! What one reconcile of a spread works with.

use std::sync::Arc;

use spread_core::{
    event::Event,
    objects::Pod,
    placement::TargetView,
    reconcile::{Standing, Surroundings},
    spread::{Layout, Spread},
};
use spread_shared::cluster::{Error, Result};

use crate::{context::Context, runtime::Request};

/// One reconcile, with the spread as it was when the reconcile began.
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

    /// The spread with its newest status. If its spec has changed meanwhile, this returns a conflict,
    /// which starts the reconcile again.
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

/// Whether a spread is in force, by what the caches hold now.
pub fn standing<'a>(context: &Context, spread: &'a Spread) -> Standing<'a> {
    Standing::of(spread, |layout| {
        let (namespace, target) = (&spread.id.namespace, &layout.target);
        let allowed = context.cluster().allow_list().check(&target.kind);
        let first_spread =
            context.spreads().targeting(namespace, target).map(|first| first.id.clone());
        let (kinds, store) = (context.kinds_to_watch(&target.kind), context.store.read());
        Surroundings {
            allowed,
            first_spread,
            unreadable: kinds.iter().find_map(|kind| store.unreadable.get(kind)).cloned(),
            is_cached: store.has_all_in(namespace)
                && kinds.iter().all(|kind| store.has_listed(kind)),
        }
    })
}
