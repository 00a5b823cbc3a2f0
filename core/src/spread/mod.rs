//! A WorkloadSpread in working form: its [`Layout`], and the [`Sequence`] of slots that it defines.

mod layout;
mod origin;
pub mod replicas_path;
mod sequence;
mod strategy;
mod uninterruptible;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, Weak},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;

pub(crate) use self::origin::{generated_name, names_a_policy, short_name};
pub use self::{
    layout::{Layout, Violation, Violations, stable_hash},
    origin::{Grant, Origin, Switches},
    sequence::{Cap, Limits, Sequence},
    strategy::{DEFAULT_WAIT, OnFailure, Strategy},
};
use crate::{
    api::{UNOBSERVED, WorkloadSpreadStatus, marks},
    condition::is_unready,
    objects::{Id, Metadata, Object, Version},
};

/// One version of a WorkloadSpread.
///
/// Any spec and any status deserialise, so that one malformed object cannot fail a whole list.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct Spread {
    pub id: Id,
    pub uid: String,
    pub version: Version,
    pub generation: i64,
    pub created: Timestamp,
    pub deleting: bool,
    /// Whether a SpreadPolicy is among the spread's owners, so that deleting the policy deletes the
    /// spread. This is false for a spread that was orphaned.
    pub is_dependent: bool,
    /// Whether adopted pods get the `metadata` of their subset's patch.
    pub patches_adopted: bool,
    /// The parsed spec, or the reason why the spec is invalid.
    pub layout: Result<Arc<Layout>, String>,
    pub status: WorkloadSpreadStatus,
}

impl Spread {
    /// The layout, if this spread places pods: its spec is valid and it is not being deleted.
    pub fn in_force(&self) -> Option<&Arc<Layout>> {
        if self.deleting { None } else { self.layout.as_ref().ok() }
    }

    /// The target's size as the controller last wrote it to the status. It is given only for a
    /// custom kind or a spread with `replicasPathList`, where `spec.replicas` may not be the size.
    pub fn declared_size(&self) -> Option<u64> {
        let layout = self.layout.as_ref().ok()?;
        let is_elsewhere = layout.target.kind.is_custom() || !layout.replicas_paths.is_empty();
        if is_elsewhere { self.status.target_replicas?.try_into().ok() } else { None }
    }

    /// `Some` if a SpreadPolicy manages this spread.
    pub fn origin(&self) -> Option<&Origin> {
        self.layout.as_ref().ok()?.origin.as_ref()
    }

    /// Whether a team has taken this spread over while a SpreadPolicy still owns it. The policy
    /// must disown the spread, or deleting the policy would delete it.
    pub(crate) fn needs_disowning(&self) -> bool {
        self.is_dependent && !self.deleting && self.layout.is_ok() && self.origin().is_none()
    }

    /// Whether `Ready` is false under the present spec.
    pub fn is_unready(&self) -> bool {
        self.status
            .conditions
            .iter()
            .any(|one| is_unready(one) && one.observed_generation == Some(self.generation))
    }

    /// Whether the controller has adopted and counted pods under the present spec.
    pub fn is_counted(&self) -> bool {
        self.status.observed_generation == Some(self.generation)
    }
}

impl Object for Spread {
    fn version(&self) -> Version {
        self.version
    }
}

#[derive(Deserialize)]
struct Wire {
    metadata: Metadata,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl From<Wire> for Spread {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let ignore = metadata.annotation(marks::IGNORE_PATCH_METADATA);
        // An unreadable status counts as none, which makes both processes list the pods.
        let mut status: WorkloadSpreadStatus =
            status.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default();
        status.observed_generation.take_if(|generation| *generation == UNOBSERVED);
        Self {
            id: metadata.id(),
            version: metadata.resource_version,
            generation: metadata.generation,
            created: metadata.creation_timestamp.unwrap_or_default(),
            deleting: metadata.deletion_timestamp.is_some(),
            is_dependent: metadata.has_owner_of_kind("SpreadPolicy"),
            patches_adopted: !ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")),
            layout: layout(spec.as_deref()).map(|mut layout| {
                if let Some(origin) = Origin::of(&metadata, &layout.target, spec.as_deref()) {
                    let layout = Arc::make_mut(&mut layout);
                    (layout.origin, layout.strategy) = (Some(origin), layout.strategy.in_policy());
                }
                layout
            }),
            status,
            uid: metadata.uid,
        }
    }
}

/// Parses a spec. Every status write sends the whole spec through the watch again, so a large spec
/// is parsed once and its layout is shared.
fn layout(spec: Option<&RawValue>) -> Result<Arc<Layout>, String> {
    const LARGE: usize = 32 << 10;
    static PARSED: Mutex<Vec<(u64, Weak<Layout>)>> = Mutex::new(Vec::new());

    let parse = || Layout::parse(spec).map(Arc::new).map_err(|error| error.to_string());
    let Some(text) = spec.map(RawValue::get).filter(|text| text.len() > LARGE) else {
        return parse();
    };
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    let mut parsed = PARSED.lock();
    parsed.retain(|(_, layout)| layout.strong_count() > 0);
    let known = parsed.iter().find(|(hash, _)| *hash == hasher.finish());
    match known.and_then(|(_, layout)| layout.upgrade()) {
        Some(layout) => Ok(layout),
        None => parse().inspect(|layout| parsed.push((hasher.finish(), Arc::downgrade(layout)))),
    }
}
