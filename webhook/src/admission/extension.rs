//! CREATE and UPDATE of one of our own kinds: refuse what could not work.

use serde_json::{Value, json};
use spread_core::{
    fleet::{FleetPolicy, Mode, SpreadPolicy},
    kinds::{self, ALL_KINDS},
    rebalancer::Rebalancer,
    validation::{dropped_nulls, extension, is_rename, rename_warning},
};
use spread_shared::cluster::{Query, Result};
use tokio::time::Instant;

use super::{Admission, briefly, until};
use crate::{
    review::{Admitted, Outcome, Refusal, Request},
    scope::Wanted,
};

impl Admission {
    pub(super) async fn validate_extension(
        &self,
        request: &Request<'_>,
        deadline: Instant,
    ) -> Outcome {
        request.expect_kind(&ALL_KINDS)?;
        let object: Value = request.object()?;
        let previous = request.old_object.map(|_| request.old_object::<Value>()).transpose()?;
        let mut found = kinds::check(&object, previous.as_ref());
        // The controller checks this too, so a failure here loses nothing.
        if request.kind.kind == "Rebalancer"
            && previous.is_none()
            && found.errors.is_empty()
            && let Ok(new) = extension::parse::<Rebalancer>(&object)
            && let Ok(Some(rival)) =
                briefly(deadline, self.rival_of(&request.namespace, &new)).await
        {
            let name = rival.metadata.name.as_deref().unwrap_or_default();
            if is_rename(&json!(rival), &object) {
                found.warnings.add("spec", rename_warning("Rebalancer", name));
            } else {
                let why = format!(
                    "Rebalancer {name:?} already moves these pods; edit that one, or delete it first"
                );
                found.errors.add("spec", why);
            }
        }
        let is_policy = request.kind.kind == "SpreadPolicy";
        let nulls =
            if is_policy { dropped_nulls(&object, previous.as_ref()) } else { Default::default() };
        found.errors.0.extend(nulls.errors.0);
        if !found.errors.is_empty() {
            return Err(Refusal::malformed(found.errors.to_string()));
        }
        if is_policy && let Ok(policy) = extension::parse::<SpreadPolicy>(&object) {
            let nodes = briefly(deadline, self.node_list.get(&self.cached.cluster)).await;
            found.warnings = policy.spec.warnings(nodes.ok().flatten().as_deref());
            found.warnings.0.extend(nulls.warnings.0);
            if let Some((policies, policy)) =
                self.policies.as_ref().zip(FleetPolicy::new(policy.clone()))
            {
                found.warnings.0.extend(
                    briefly(deadline, policies.warnings(&policy)).await.unwrap_or_default().0,
                );
            }
            let takes_effect = policy.spec.mode != Some(Mode::Audit) && !request.dry_run;
            if takes_effect && let Some(narrowing) = &self.narrowing {
                until(deadline, narrowing.cover(Wanted::Everywhere)).await.map_err(|error| {
                    Refusal::unavailable(format!(
                        "cannot widen the webhook's configuration, so first pods would not be \
                         placed: {error}; try again, or set the chart's webhook.scope to All"
                    ))
                })?;
            }
        }
        Ok(Admitted::Accepted(found.warnings.0.iter().map(ToString::to_string).collect()))
    }

    /// A Rebalancer that moves the same pods as this valid one. A generated Rebalancer is
    /// no rival, because a team's own Rebalancer replaces it.
    async fn rival_of(&self, namespace: &str, new: &Rebalancer) -> Result<Option<Rebalancer>> {
        let fields = match (&new.spec.workload_spread, &new.spec.handover) {
            (Some(spread), _) => format!("spec.workloadSpread={spread}"),
            (_, Some(handover)) => format!("spec.handover.from.name={}", handover.from.name),
            (None, None) => return Ok(None),
        };
        let query = Query::all::<Rebalancer>(namespace).with_fields(fields);
        if !self.cached.cluster.has_any_cached(&query).await? {
            return Ok(None);
        }
        let is_rival = |one: &Rebalancer| {
            one.metadata.name != new.metadata.name
                && one.spec.overlaps(&new.spec)
                && !one.is_generated()
        };
        let others = self.cached.cluster.list::<Rebalancer>(&query).await?;
        Ok(others.into_iter().find(is_rival))
    }
}
