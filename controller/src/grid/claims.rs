//! Growing a unit's claims, and replacing its StatefulSet beneath its pods.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::Patch;
use serde_json::{Value, json};
use spread_core::{
    clock::Clock,
    event::Event,
    grid::{Child, MANAGER, Replacement, UnitGoal, UnitPhase, claims},
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::{apply, inventory::RECHECK, unit::Unit};

/// The field manager of what others had added to a StatefulSet that was replaced. Ours would drop it.
const KEEPER: &str = "workloadspread-kept";

impl Unit<'_> {
    /// Takes one step towards claims of the declared size.
    pub(super) async fn resize(&mut self, set: &Child) -> Result {
        let is_ours =
            self.plan.goal == UnitGoal::Wanted && !self.plan.is_left_alone && !self.is_held;
        let wanted = self.plan.blueprint.stateful_set(self.plan.desired).ok().filter(|_| is_ours);
        let are_resized = wanted
            .as_ref()
            .map_or(Ok(false), |wanted| claims::are_resized(&wanted["spec"], &set.spec));
        // A new StatefulSet has adopted the pods once it has observed its spec.
        if are_resized != Ok(true)
            && self.plan.live.is_some()
            && set.set.is_observed
            && !set.is_deleting()
        {
            self.plan.status.replacement = None;
        }
        let are_resized = are_resized.map_err(Error::Refused)?;
        match wanted {
            Some(wanted) if are_resized || !self.plan.status.growing_claims.is_empty() => {
                self.grow(&wanted["spec"], set).await?;
                if are_resized {
                    self.replace(wanted, set).await?;
                }
            }
            None if self.plan.goal == UnitGoal::Removed => self.plan.status.growing_claims.clear(),
            _ => {}
        }
        let status = &mut self.plan.status;
        if are_resized || status.replacement.is_some() || !status.growing_claims.is_empty() {
            self.scope.requeue_in(RECHECK);
            if status.phase == UnitPhase::Ready {
                status.phase = UnitPhase::Updating;
            }
        }
        Ok(())
    }

    /// None is changed unless all can be.
    async fn grow(&mut self, wanted: &Value, set: &Child) -> Result {
        let (scope, all) =
            (self.scope, Query::all::<PersistentVolumeClaim>(&self.scope.id.namespace));
        let listed = self.claims.get_or_try_init(|| scope.cluster().list(&all)).await?;
        claims::check_shrinking(wanted, set, listed).map_err(Error::Refused)?;
        let growths = claims::growths(wanted, set, listed);
        for dry_run in [true, false] {
            for (claim, patch) in
                growths.iter().filter_map(|one| Some((one.claim, one.patch.clone()?)))
            {
                let (query, write) = (
                    all.clone().named(claim),
                    Write::Managed { patch: Patch::Merge(patch), manager: MANAGER, dry_run },
                );
                let written = match dry_run {
                    true => scope.cluster().write(&query, write).await,
                    false => scope.context.write("grow", &query, write).await,
                };
                written.map_err(|error| match error {
                    Error::Refused(why) => Error::Refused(format!(
                        "claim {claim} cannot grow; set its size back, or mend this: {why}"
                    )),
                    other => other,
                })?;
            }
        }
        self.plan.status.growing_claims =
            growths.iter().filter(|one| one.is_awaited).map(|one| one.claim.into()).collect();
        Ok(())
    }

    /// What the next StatefulSet needs is in the status before this one goes.
    async fn replace(&mut self, mut wanted: Value, set: &Child) -> Result {
        let (scope, status) = (self.scope, &mut self.plan.status);
        let Some(replacement) =
            Replacement::of(&wanted["spec"], set).filter(|_| status.drain.is_none())
        else {
            return Ok(());
        };
        replacement.annotate(&mut wanted);
        // No unit has such a name, so this is what a new one would get.
        if apply::pod_template(scope, &format!("{}-headless", set.name()), wanted).await?
            != set.spec["template"]
        {
            let why = "others have added to its pod template, so a new StatefulSet with other claims would restart its pods; \
                       add the same to the grid's template";
            (status.replacement, status.message) = (None, Some(why.into()));
            return Ok(());
        }
        scope.requeue_now();
        if status.replacement.replace(replacement.clone()) != Some(replacement) {
            return Ok(());
        }
        let query = apply::query(set.kind, &scope.id.namespace).named(set.name());
        match scope.context.write("replace", &query, Write::Orphan(set.version())).await {
            Ok(_) => scope.publish(Event::normal(
                "UnitResized",
                format!("Unit {} gets claims of another size", status.name),
            )),
            Err(Error::Conflict) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Hands the annotations of a replacement back to another field manager.
    pub(super) async fn disown_annotations(&self) -> Result {
        let found = self
            .plan
            .status
            .replacement
            .clone()
            .zip(self.plan.live.filter(|live| !live.is_deleting()));
        let Some((mut replacement, live)) = found else { return Ok(()) };
        let present = &live.spec["template"]["metadata"]["annotations"];
        replacement.annotations.retain(|key, value| present[key] == *value);
        if replacement.annotations.is_empty() {
            return Ok(());
        }
        let metadata = json!({"name": live.name(), "uid": live.metadata.uid});
        let mut kept =
            json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata});
        replacement.annotate(&mut kept);
        let query = apply::query(live.kind, &self.scope.id.namespace).named(live.name());
        let write = Write::Managed { patch: Patch::Apply(kept), manager: KEEPER, dry_run: false };
        self.scope.context.write("apply", &query, write).await.map(drop)
    }
}
