//! Which of a plan's changes are written, and what is remembered of the writes that failed.

use std::collections::HashMap;

use super::{Change, PolicyVersion, WriteReason};
use crate::{condition::Verdict, spread::Spread};

/// The generated spreads of one namespace that could not be written, by name.
#[derive(Default)]
pub struct WriteFailures {
    /// The API server's answer to each write of this reconcile that failed.
    refused: HashMap<String, String>,
    /// The spreads that were not stored as they were written. Writing such a spread again would never
    /// end, so it is left until the policy or the spread changes.
    altered: HashMap<String, Attempt>,
}

/// A version of a policy, and the version of a spread that came of writing it.
#[derive(PartialEq)]
struct Attempt {
    policy: PolicyVersion,
    spread_uid: String,
    spread_generation: i64,
}

impl Attempt {
    fn new(change: &Change<'_>, spread: &Spread) -> Option<Self> {
        Some(Self {
            policy: change.policy()?.version(),
            spread_uid: spread.uid.clone(),
            spread_generation: spread.generation,
        })
    }
}

impl WriteFailures {
    /// Returns the changes that a reconcile is to write. It forgets every failure but those that would only recur.
    pub fn begin<'a>(&mut self, changes: &'a [Change<'a>]) -> Vec<&'a Change<'a>> {
        let altered = std::mem::take(self).altered;
        let mut writes = Vec::new();
        for change in changes {
            let attempt = change.spread().and_then(|spread| Attempt::new(change, spread));
            if let Some(attempt) = attempt
                && altered.get(&change.name()) == Some(&attempt)
            {
                self.altered.insert(change.name(), attempt);
            } else {
                writes.push(change);
            }
        }
        writes
    }

    /// Takes the spread that a change left in the cluster.
    pub fn note_stored(&mut self, change: &Change<'_>, stored: &Spread) {
        let is_as_written = change.policy().is_none_or(|policy| policy.is_kept_by(stored));
        if !is_as_written && let Some(attempt) = Attempt::new(change, stored) {
            self.altered.insert(change.name(), attempt);
        }
    }

    pub fn note_refused(&mut self, change: &Change<'_>, answer: String) {
        self.refused.insert(change.name(), answer);
    }

    pub(super) fn has_refusals(&self) -> bool {
        !self.refused.is_empty()
    }

    /// Why the spread of this name cannot be written, if it cannot.
    pub(super) fn of(&self, spread: &str) -> Option<Verdict<WriteReason>> {
        if let Some(answer) = self.refused.get(spread) {
            return Some(Verdict::no(WriteReason::WriteFailed, answer));
        }
        let why = "Its spread was stored with another spec. Kruise's CRD drops our fields; install the chart's";
        self.altered.contains_key(spread).then(|| Verdict::no(WriteReason::SpecAltered, why))
    }
}
