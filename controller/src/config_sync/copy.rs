//! Writing the proven copy of the ConfigMap.

use k8s_openapi::api::core::v1::ConfigMap;
use spread_core::config_sync::{CopyPlan, CopyState, proven_name};
use spread_shared::cluster::{Error, Query, Write};

use crate::extension::Scope;

pub async fn write(scope: &Scope<'_>, plan: &CopyPlan) -> CopyState {
    let write = match plan {
        CopyPlan::UpToDate => return CopyState::UpToDate,
        CopyPlan::NameTaken => {
            let why = "the API server refused: it exists and is not this ConfigSync's; rename one of them";
            return CopyState::Failed(why.into());
        }
        CopyPlan::Create(manifest) => Write::Create(manifest.clone()),
        CopyPlan::Replace(manifest) => Write::Replace(manifest.clone()),
    };
    let query = Query::one::<ConfigMap>(&scope.sibling(&proven_name(&scope.id.name)));
    match scope.context.write("copy", &query, write).await {
        // After a conflict, the watch is about to bring a newer copy.
        Ok(_) | Err(Error::Conflict) => CopyState::Updating,
        Err(error) => CopyState::Failed(error.to_string()),
    }
}
