use k8s_openapi::api::{core::v1::Toleration, node::v1::Scheduling};
use serde::Deserialize;

use super::{Id, Labels, Object, Version, meta::Metadata};

/// What a RuntimeClass adds to the scheduling rules of each pod that names it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(from = "Wire")]
pub struct RuntimeClass {
    pub id: Id,
    pub version: Version,
    pub node_selector: Labels,
    pub tolerations: Vec<Toleration>,
}

#[derive(Deserialize)]
struct Wire {
    metadata: Metadata,
    scheduling: Option<Scheduling>,
}

impl From<Wire> for RuntimeClass {
    fn from(Wire { metadata, scheduling }: Wire) -> Self {
        let Scheduling { node_selector, tolerations } = scheduling.unwrap_or_default();
        Self {
            id: metadata.id(),
            version: metadata.resource_version,
            node_selector: node_selector.unwrap_or_default(),
            tolerations: tolerations.unwrap_or_default(),
        }
    }
}

impl Object for RuntimeClass {
    fn version(&self) -> Version {
        self.version
    }
}
