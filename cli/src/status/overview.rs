//! The status of a whole cluster, with a line for each workload.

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
        for item in &self.items {
            match item {
                Report::Spread(spread) => rows.push(spread.row()),
                Report::Extension(other) => others.push(other),
            }
        }
        others.iter().try_for_each(|other| writeln!(f, "{other}"))?;
        if rows.len() > 1 { output::table(f, "", &rows) } else { Ok(()) }
    }
}
