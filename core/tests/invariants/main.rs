//! The invariants of `docs/hooks.md`, under random edits, evictions, restarts and failures.
//!
//! Each model carries out the rules' decisions as the controller does. Set `PROPTEST_CASES` to run more
//! cases.

#![allow(clippy::unwrap_used)]

mod pushes;
mod unit;

use jiff::{SignedDuration, Timestamp};
use proptest::test_runner::{Config, RngSeed};

fn config() -> Config {
    let default = Config { failure_persistence: None, ..Config::default() };
    let is_given = default.rng_seed != RngSeed::Random;
    Config { rng_seed: if is_given { default.rng_seed } else { RngSeed::Fixed(1) }, ..default }
}

fn at(seconds: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(1_000_000 + seconds)
}
