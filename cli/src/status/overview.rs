//! The status of a whole cluster or of a policy, with a line for each workload.

use std::fmt;

use super::{Report, spread::SpreadReport};
use crate::output;

#[derive(serde::Serialize)]
pub struct Overview {
    pub items: Vec<Report>,
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut rows, mut others) =
            (vec![SpreadReport::HEADER.map(String::from).to_vec()], Vec::new());
        let has_policy =
            self.items.iter().any(|item| matches!(item, Report::Extension(one) if one.is_policy()));
        for item in &self.items {
            match item {
                Report::Spread(spread) => rows.push(spread.row()),
                // The policy says so once for all of its Rebalancers.
                Report::Extension(other) if has_policy && other.is_frozen_by_policy() => {}
                Report::Extension(other) => others.push(other),
            }
        }
        others.iter().try_for_each(|other| writeln!(f, "{other}"))?;
        if rows.len() > 1 { output::table(f, "", &rows) } else { Ok(()) }
    }
}
