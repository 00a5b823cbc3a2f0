//! The reads from the API server that [`fresh`] decides by.

use spread_core::{
    objects::Target,
    reconcile::fresh::{self, Lineage, Settling},
};
use spread_shared::cluster::Result;

use super::scope::Scope;

impl Scope<'_> {
    /// Whether the cache or the ledger has every pod of the target that is in a subset.
    pub async fn has_every_pod(&self) -> Result<bool> {
        let (cluster, namespace, target) =
            (self.context.cluster(), &self.spread.id.namespace, &self.layout.target);
        let listed = self.live_pods().await?;
        let (spread, view, allow_list) = (self.latest()?, self.view(), cluster.allow_list());
        let has_spread =
            |other: &Target| self.context.spreads().targeting(namespace, other).is_some();
        for owner in fresh::owners_of_unseen_pods(&spread, self.layout, &view, &listed) {
            if view.owners().any(|cached| cached.uid == owner.uid) {
                return Ok(false);
            }
            let mut lineage = Lineage::new(owner);
            while let Some(next) = lineage.next(&allow_list, target)
                && let Some(workload) = cluster.workload(namespace, &next).await?
            {
                lineage.push(workload);
            }
            if lineage.belongs_to(&allow_list, target, has_spread) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the status may say that a StatefulSet's ordinals are settled.
    pub async fn may_settle(&self) -> Result<bool> {
        let (spread, layout, cluster) = (self.spread, self.layout, self.context.cluster());
        match fresh::settling(spread, layout, &self.view()) {
            Settling::No => Ok(false),
            Settling::Yes => Ok(true),
            Settling::NeedsPodList => {
                match cluster.workload(&spread.id.namespace, &layout.target).await? {
                    Some(target) => Ok(fresh::confirms_settling(
                        spread,
                        layout,
                        &target,
                        &cluster.pods(&target).await?,
                    )),
                    None => Ok(true),
                }
            }
        }
    }
}
