//! The bounds on reviews, with the real binary under a cap on its memory.

#![allow(clippy::unwrap_used, clippy::panic)]

mod support;

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};
use support::{Server, fixture, webhook};
use tempfile::NamedTempFile;

/// As `docs/operations.md` advises. An allocation beyond it fails, which ends the process.
const CAP_MIB: usize = 128;

fn capped() -> Server {
    let (webhook, mut shell) = (webhook(&fixture("manifests")), Command::new("/bin/sh"));
    shell.args(["-c", &format!("ulimit -d {}; exec \"$@\"", CAP_MIB << 10), "sh"]);
    shell.arg(webhook.get_program()).args(webhook.get_args()).env_clear();
    Server::run(shell)
}

/// The review of a spread's pod whose container has this many variables.
fn review(variables: usize, value: &str) -> NamedTempFile {
    let review = fs::read(fixture("create.review.json")).unwrap();
    let mut review: Value = serde_json::from_slice(&review).unwrap();
    review["request"]["object"]["spec"]["containers"][0]["env"] =
        (0..variables).map(|i| json!({"name": format!("V{i}"), "value": value})).collect();
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, review.to_string()).unwrap();
    file
}

fn post(server: &Server, body: &NamedTempFile, headers: &[&str]) -> Child {
    let mut curl = Command::new("curl");
    curl.args(["-sk", "--noproxy", "*", "--max-time", "60", "-w", "%{http_code}"]);
    for header in ["Content-Type: application/json", "Expect:"].iter().chain(headers) {
        curl.args(["-H", header]);
    }
    curl.args(["--data-binary", &format!("@{}", body.path().display())]);
    curl.arg(format!("https://{}/mutate-pod", server.address))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

/// The body, followed by the status.
fn answer(curl: Child) -> String {
    String::from_utf8(curl.wait_with_output().unwrap().stdout).unwrap()
}

#[track_caller]
fn assert_placed(answer: &str) {
    let is_placed = answer.contains(r#""allowed":true"#) && answer.contains(r#""patch":"#);
    assert!(is_placed, "{answer:.300}");
}

#[test]
fn unfinished_bodies_are_turned_away_and_keep_no_other_review_waiting() {
    let (server, large) = (capped(), review(6, &"x".repeat(1_000_000)));
    let unfinished: Vec<_> =
        (0..40).map(|_| post(&server, &large, &["Content-Length: 7000000"])).collect();
    assert_placed(&answer(post(&server, &review(1, ""), &[])));

    let answers: Vec<_> = unfinished.into_iter().map(answer).collect();
    for expected in ["did not arrive within 5s\n408", "14 MiB in all are under way; try again\n503"]
    {
        assert!(answers.iter().any(|answer| answer.ends_with(expected)), "{answers:?}");
    }
    assert_placed(&answer(post(&server, &large, &[])));
}

#[test]
fn a_pod_of_very_many_parts_is_placed_up_to_the_limit_and_refused_beyond() {
    let (server, heaviest) = (capped(), review(19_900, ""));
    let reviews: Vec<_> = (0..4).map(|_| post(&server, &heaviest, &[])).collect();
    reviews.into_iter().for_each(|curl| assert_placed(&answer(curl)));

    let refusal = answer(post(&server, &review(40_000, ""), &[]));
    assert!(refusal.contains("JSON objects, and the limit is 20000; move its"), "{refusal:.300}");
}
