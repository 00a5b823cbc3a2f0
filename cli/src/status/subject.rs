//! Which objects `status` shows.

use std::collections::BTreeSet;

use spread_core::{objects::Id, spread::Spread};

use super::extensions::ExtensionReport;
use crate::{
    output,
    reference::{self, Reference},
};

#[derive(Clone, Debug)]
pub struct Subject(Reference);

impl Subject {
    pub fn parse(text: &str) -> Result<Self, String> {
        match reference::parse(text)? {
            Reference::Pod(_) => Err(format!("for a pod, run kubectl spread explain {text}")),
            reference => Ok(Self(reference)),
        }
    }

    pub fn is_policy(&self) -> bool {
        matches!(self.0, Reference::Policy(_))
    }

    /// Whether it is this name, without a kind.
    pub fn is_named(&self, name: &str) -> bool {
        matches!(&self.0, Reference::Bare(own) if own == name)
    }

    pub fn has_spread(&self, spread: &Spread) -> bool {
        let (target, origin) = (spread.layout.as_ref().map(|one| &one.target), spread.origin());
        match &self.0 {
            Reference::Bare(name) => {
                spread.id.name == *name
                    || (origin.is_some() && target.is_ok_and(|target| target.name == *name))
            }
            Reference::Spread(name) => spread.id.name == *name,
            Reference::Policy(name) => origin.is_some_and(|origin| origin.grant.policy == *name),
            Reference::Workload(own) => target.is_ok_and(|target| reference::is_same(own, target)),
            Reference::Pod(_) => false,
        }
    }

    /// Whether an object of another kind is shown beside these `spreads`.
    pub fn has_other(&self, other: &ExtensionReport, spreads: &BTreeSet<&Id>) -> bool {
        let spread = other.spread();
        let is_named = match &self.0 {
            Reference::Bare(name) => {
                other.name == *name || spread.as_ref().is_some_and(|id| id.name == *name)
            }
            Reference::Policy(name) => other.is_policy() && other.name == *name,
            Reference::Workload(own) => other.handover().any(|one| reference::is_same(own, &one)),
            Reference::Spread(_) | Reference::Pod(_) => false,
        };
        is_named || spread.is_some_and(|id| spreads.contains(&id))
    }

    /// The error for a subject that was not found in this namespace.
    pub fn missing(&self, namespace: &str) -> String {
        let place = output::place(namespace);
        match &self.0 {
            Reference::Bare(name) | Reference::Pod(name) => {
                format!("nothing is named {name:?} in {place}")
            }
            Reference::Spread(name) => format!("no WorkloadSpread is named {name:?} in {place}"),
            Reference::Policy(name) => {
                format!("found no SpreadPolicy named {name:?}, and no spread of it in {place}")
            }
            Reference::Workload(target) => format!(
                "no WorkloadSpread targets {target} in {place}; kubectl spread explain says why"
            ),
        }
    }
}
