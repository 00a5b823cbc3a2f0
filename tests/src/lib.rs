//! A real Kubernetes control plane on loopback, with the chart installed, for the tests, the demo
//! and the benchmark.

// This is test code: a failed step should stop the test, and say why.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod availability;
pub mod churn;
pub mod docs;
pub mod manifests;
mod namespace;
pub mod released;
pub mod sandbox;
pub mod servers;
pub mod stored;

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
    time::{Duration, Instant},
};

pub use namespace::Namespace;
pub use sandbox::Sandbox;

/// Runs the forwarders, the kubelets and every request, so that the tests can be plain functions.
pub static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// Generous, since it only matters when a test is about to fail.
const PATIENCE: Duration = Duration::from_secs(120);

/// A path within the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A number from the environment, with which a seeded test is run on more cases or on others.
pub fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

/// Polls until `check` succeeds. Its error says what it saw instead.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match check() {
            Ok(value) => return value,
            Err(saw) if started.elapsed() > PATIENCE => {
                panic!("gave up waiting for {what}; saw: {saw}")
            }
            Err(_) => std::thread::sleep(
                (started.elapsed() / 4)
                    .clamp(Duration::from_millis(25), Duration::from_millis(250)),
            ),
        }
    }
}

/// Polls until `actual` returns `expected`.
#[track_caller]
pub fn eventually_eq<T: PartialEq<E> + std::fmt::Debug, E: std::fmt::Debug>(
    what: &str,
    expected: E,
    mut actual: impl FnMut() -> T,
) {
    eventually(&format!("{what} to be {expected:?}"), || {
        let actual = actual();
        if actual == expected { Ok(()) } else { Err(format!("{actual:?}")) }
    });
}
