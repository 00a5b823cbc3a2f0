//! Saying so on the objects of a kind that nothing serves. Their last status would otherwise stay for good.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;
use spread_core::{
    condition::{Unreconciled, Verdict},
    config_sync::ConfigSync,
    fleet::SpreadPolicy,
    grid::StatefulGrid,
    objects::{Id, Object},
    rebalancer::Rebalancer,
    write_back::{Action, Before, Commit},
};
use spread_shared::cluster::{Client, Error, Query, Result, Write};

use crate::settings::Feature;

/// The operator that served a kind may outlive the upgrade by its grace period.
const LAST_WRITE: Duration = Duration::from_secs(30);

/// Marks the objects, and again until a pass has succeeded that nothing can have overwritten. An object
/// that is created or edited afterwards shows by its `observedGeneration` that nothing has looked at it.
pub async fn keep_marked(client: Client, kinds: Vec<Feature>) {
    let mut may_be_overwritten = true;
    loop {
        match mark(&client, &kinds).await {
            Ok(()) if !may_be_overwritten => return,
            Ok(()) => may_be_overwritten = false,
            Err(error) => tracing::warn!(%error, "cannot mark the objects of a disabled kind"),
        }
        tokio::time::sleep(LAST_WRITE).await;
    }
}

pub async fn mark(client: &Client, kinds: &[Feature]) -> Result {
    for kind in kinds {
        let query = match kind {
            Feature::Rebalancer => Query::all::<Rebalancer>,
            Feature::StatefulGrid => Query::all::<StatefulGrid>,
            Feature::ConfigSync => Query::all::<ConfigSync>,
            Feature::SpreadPolicy => Query::all::<SpreadPolicy>,
        }("");
        // A kind that was never enabled has no CRD.
        for object in Error::optional(client.list::<Value>(&query).await)?.unwrap_or_default() {
            let metadata =
                ObjectMeta::deserialize(&object["metadata"]).map_err(Error::unreadable)?;
            let before = Before {
                metadata: &metadata,
                status: object["status"].clone(),
                routine: Vec::new(),
            };
            let why =
                format!("Nothing acts on a {}; enable the kind in the chart's values", kind.kind());
            let why = Verdict::no(Unreconciled::KindNotServed, why).any();
            let commit = Commit { kept: Vec::new(), ..before.failed(why, before.used_hooks()) };
            let id = Id::new(
                metadata.namespace.as_deref().unwrap_or_default(),
                metadata.name.as_deref().unwrap_or_default(),
            );
            for action in before.actions(commit, client.now()) {
                if let Action::SetStatus(status) = action {
                    let (query, write) = (
                        Query::at(query.resource.clone(), &id),
                        Write::Status(status, object.version()),
                    );
                    Error::optional(client.write::<IgnoredAny>(&query, write).await)?;
                }
            }
        }
    }
    Ok(())
}
