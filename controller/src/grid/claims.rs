//! Growing a unit's claims, and replacing its StatefulSet without restarting its pods.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::Patch;
use serde_json::Value;
use spread_core::{
    clock::Clock,
    event::Event,
    grid::{Child, MANAGER, ReplaceStep, Resize, claims, headless_name},
};
use spread_shared::cluster::{Error, Query, Result, Write};

use super::{
    apply,
    unit::{Unit, UnitError},
};

/// The field manager of the annotations that others had added to a StatefulSet before we replaced it.
const KEEPER: &str = "workloadspread-kept";

impl Unit<'_> {
    /// Takes one step towards claims of the declared size.
    pub(super) async fn resize(&mut self, set: &Child) -> Result<(), UnitError> {
        let resize = self.plan.next_resize(set).map_err(UnitError::Impossible)?;
        let replaces_set = resize.as_ref().is_some_and(|resize| resize.replaces_set);
        if let Some(Resize { wanted, .. }) = resize {
            self.grow(&wanted["spec"], set).await?;
            if replaces_set {
                self.replace(wanted, set).await?;
            }
        }
        self.plan.report_resize(replaces_set);
        Ok(())
    }

    /// Every patch is first sent as a dry run, so that no claim changes unless all of them can.
    async fn grow(&mut self, wanted: &Value, set: &Child) -> Result<(), UnitError> {
        let scope = self.scope;
        let all = Query::all::<PersistentVolumeClaim>(&scope.id.namespace);
        let listed = self.claims.get_or_try_init(|| scope.cluster().list(&all)).await?;
        claims::check_shrinking(wanted, set, listed).map_err(UnitError::Impossible)?;
        let growths = claims::growths(wanted, set, listed);
        for dry_run in [true, false] {
            for growth in &growths {
                let (claim, Some(patch)) = (growth.claim, growth.patch.clone()) else { continue };
                let query = all.clone().named(claim);
                let write =
                    Write::Managed { patch: Patch::Merge(patch), manager: MANAGER, dry_run };
                let written = if dry_run {
                    scope.cluster().write(&query, write).await
                } else {
                    scope.context.write("grow", &query, write).await
                };
                written.map_err(|error| match error {
                    Error::Refused(why) => UnitError::Impossible(format!(
                        "claim {claim} cannot grow; set its size back, or mend this: {why}"
                    )),
                    other => UnitError::Request(other),
                })?;
            }
        }
        self.plan.status.growing_claims =
            growths.iter().filter(|one| one.is_awaited).map(|one| one.claim.into()).collect();
        Ok(())
    }

    /// Takes one step towards deleting the `set`. A later reconcile makes its successor.
    async fn replace(&mut self, mut wanted: Value, set: &Child) -> Result {
        let scope = self.scope;
        let Some(replacement) = self.plan.replacement(&wanted, set) else { return Ok(()) };
        replacement.annotate(&mut wanted);
        // No StatefulSet of a unit has such a name, so the dry run shows what a new one would get.
        let next_template = apply::pod_template(scope, &headless_name(set.name()), wanted).await?;
        match self.plan.replace_step(replacement, &next_template, set) {
            ReplaceStep::Keep => return Ok(()),
            ReplaceStep::Record => {}
            ReplaceStep::Orphan => self.orphan(set).await?,
        }
        scope.requeue_now();
        Ok(())
    }

    /// Deletes the `set` without its pods, unless it has changed since it was read.
    async fn orphan(&mut self, set: &Child) -> Result {
        let query = apply::query(set.kind, &self.scope.id.namespace).named(set.name());
        match self.scope.context.write("replace", &query, Write::Orphan(set.version())).await {
            Ok(_) => {
                let message = format!("Unit {} gets claims of another size", self.plan.status.name);
                self.scope.publish(Event::normal("UnitResized", message));
                Ok(())
            }
            Err(Error::Conflict) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Makes [`KEEPER`] a manager of the annotations that a replacement has carried over.
    pub(super) async fn keep_annotations(&self) -> Result {
        let Some((live, kept)) = self.plan.kept_annotations() else { return Ok(()) };
        let query = apply::query(live.kind, &self.scope.id.namespace).named(live.name());
        let write = Write::Managed { patch: Patch::Apply(kept), manager: KEEPER, dry_run: false };
        self.scope.context.write("apply", &query, write).await.map(drop)
    }
}
