//! How much of a fleet runs in each subset, what that saves, and what holds the rest back.
//!
//! An [`Entry`] is a workload that counts, with the spread that it is measured by. Its pods give
//! [`Figures`], and figures add up: by namespace in `kubectl spread report`, and by policy in the
//! controller's gauges. docs/report.md defines each of them.

mod count;
mod entry;
mod figures;
mod prices;
#[cfg(test)]
mod tests;

pub use self::{
    entry::Entry,
    figures::{Amount, Figures, Fractions, Hindrance, Usage},
    prices::{Price, Prices},
};
