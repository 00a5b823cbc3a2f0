use std::{collections::BTreeMap, fmt};

use derive_more::Display;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

use super::{Driver, Kind, Owner, Target};

pub type Labels = BTreeMap<String, String>;

/// The namespace and name of an object.
#[derive(Clone, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{namespace}/{name}")]
pub struct Id {
    pub namespace: String,
    pub name: String,
}

impl Id {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// A `resourceVersion`, as a number. Kubernetes guarantees from 1.35 that versions can be compared,
/// and with etcd they always could be.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u64);

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)?.as_str() {
            "" => Ok(Self::default()),
            digits => digits.parse().map(Self).map_err(serde::de::Error::custom),
        }
    }
}

/// The start of the year 9000, which leaves room to add any wait to it.
const FAR_FUTURE: Timestamp = Timestamp::constant(221_845_392_000, 0);

/// Reads a time, and clamps it to [`FAR_FUTURE`]. The API server accepts times up to the end of the
/// year 9999 and beyond, which [`Timestamp`] cannot represent.
pub(super) fn any_time<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Timestamp>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    Ok(text.map(|text| text.parse().map_or(FAR_FUTURE, |time| FAR_FUTURE.min(time))))
}

/// Something that can be watched.
pub trait Object: serde::de::DeserializeOwned + Clone + fmt::Debug + Send + 'static {
    fn version(&self) -> Version;
}

/// A whole manifest.
impl Object for serde_json::Value {
    fn version(&self) -> Version {
        Version::deserialize(&self["metadata"]["resourceVersion"]).unwrap_or_default()
    }
}

/// An object as the API server sends it.
#[derive(Deserialize)]
#[serde(expecting = "a pod or another object")]
pub(super) struct Wire<Spec: Default, Status: Default> {
    pub metadata: Metadata,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: Version,
    pub generation: i64,
    #[serde(deserialize_with = "any_time")]
    pub creation_timestamp: Option<Timestamp>,
    #[serde(deserialize_with = "any_time")]
    pub deletion_timestamp: Option<Timestamp>,
    pub labels: Option<Labels>,
    annotations: Option<Labels>,
    owner_references: Option<Vec<OwnerReference>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnerReference {
    api_version: String,
    kind: String,
    name: String,
    uid: String,
    controller: Option<bool>,
}

impl Metadata {
    pub fn id(&self) -> Id {
        Id::new(&self.namespace, &self.name)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
    }

    pub fn is_owned(&self) -> bool {
        self.controller().is_some()
    }

    pub(crate) fn has_owner_of_kind(&self, kind: &str) -> bool {
        self.owner_references.iter().flatten().any(|owner| owner.kind == kind)
    }

    /// The controlling owner, if it is a pod.
    pub fn driver(&self) -> Option<Driver> {
        let owner = self.controller().filter(|one| one.api_version == "v1" && one.kind == "Pod")?;
        Some(Driver { name: owner.name.clone(), uid: owner.uid.clone() })
    }

    /// The controlling owner, if it is of a kind that we serve.
    pub fn owner(&self) -> Option<Owner> {
        let owner = self.controller()?;
        let kind = Kind::find(&owner.api_version, &owner.kind)?;
        Some(Owner { target: Target { kind, name: owner.name.clone() }, uid: owner.uid.clone() })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Condition {
    #[serde(rename = "type")]
    pub type_: String,
    pub status: String,
    pub reason: Option<String>,
    pub message: Option<String>,
    #[serde(deserialize_with = "any_time")]
    pub last_transition_time: Option<Timestamp>,
}

/// The condition of this type, if it has this status.
pub(super) fn condition<'a>(
    all: &'a [Condition],
    type_: &str,
    status: &str,
) -> Option<&'a Condition> {
    all.iter().find(|condition| condition.type_ == type_ && condition.status == status)
}
