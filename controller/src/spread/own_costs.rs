//! Restoring the deletion costs that a workload gave its pods, once the workload's spread is gone.
//!
//! Our ranks would otherwise outweigh every cost that the workload gives a later pod.

use std::{collections::HashSet, sync::Arc, time::Duration};

use spread_core::{
    objects::{Id, Pod},
    placement::PodChange,
};
use spread_shared::cluster::{Error, Query, Result};

use crate::{
    context::Context,
    runtime::{Reconciler, Request},
};

/// Its queue has the namespaces that have lost a spread.
pub struct OwnCosts(pub Arc<Context>);

impl Reconciler for OwnCosts {
    const KIND: &str = "Namespace";
    /// A SpreadPolicy's spreads are deleted by the hundred, and each reconcile lists the namespace's
    /// pods.
    const PAUSE: Duration = Duration::from_secs(5);
    type State = ();

    async fn reconcile(&self, request: &Request, (): &mut ()) -> Result {
        let (context, namespace) = (&*self.0, &request.id.name);
        let has_no_spread = |pod: &Pod| {
            let named = pod.matched.as_ref().map(|matched| Id::new(namespace, &matched.name));
            named.is_some_and(|spread| context.spreads().get(&spread).is_none())
        };
        let mut pods = context.cluster().list::<Pod>(&Query::pods(namespace)).await?;
        pods.retain(|pod| pod.is_active() && !pod.retiring && has_no_spread(pod));
        let owner = |pod: &Pod| pod.owner.as_ref().map(|owner| owner.uid.clone());
        let with_costs: HashSet<_> =
            pods.iter().filter(|pod| pod.own_cost.is_some()).map(owner).collect();
        for pod in
            pods.iter().filter(|pod| pod.cost != pod.own_cost && with_costs.contains(&owner(pod)))
        {
            Error::optional(
                context.change_pod(pod, PodChange::Reinstate { cost: pod.own_cost }).await,
            )?;
        }
        Ok(())
    }
}
