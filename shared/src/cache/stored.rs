use std::fmt::Debug;

use kube::{Resource, ResourceExt, core::DeserializeGuard};
use serde::{Deserialize, de::DeserializeOwned};
use spread_core::objects::{Id, Object, Version};

use super::Row;

/// A whole object. Of a malformed one the metadata is kept, so that it harms no other.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "DeserializeGuard<K>", bound = "K: Resource + DeserializeOwned")]
pub struct Stored<K> {
    pub id: Id,
    version: Version,
    pub guard: DeserializeGuard<K>,
}

impl<K> Stored<K> {
    pub fn object(&self) -> Option<&K> {
        self.guard.0.as_ref().ok()
    }
}

impl<K: Resource> From<DeserializeGuard<K>> for Stored<K> {
    fn from(mut guard: DeserializeGuard<K>) -> Self {
        guard.meta_mut().managed_fields = None;
        let id = Id::new(guard.namespace().unwrap_or_default(), guard.name_any());
        let version = guard.resource_version().and_then(|digits| digits.parse().ok());
        Self { id, version: Version(version.unwrap_or(0)), guard }
    }
}

impl<K: Resource + DeserializeOwned + Clone + Debug + Send + 'static> Object for Stored<K> {
    fn version(&self) -> Version {
        self.version
    }
}

impl<K> Row for Stored<K>
where
    Self: Object,
{
    fn id(&self) -> &Id {
        &self.id
    }

    fn is_like(&self, other: &Self) -> bool {
        self.version == other.version
    }
}
