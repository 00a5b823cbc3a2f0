//! The real binary on a folder of manifests, called with real `curl`.

#![allow(clippy::unwrap_used, clippy::panic)]

mod support;

use std::{fs, io::Write, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spread_core::api::marks;
use support::{Server, fixture, webhook};

fn review(case: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(&format!("{case}.review.json"))).unwrap()).unwrap()
}

impl Server {
    fn start() -> Self {
        Self::on(&fixture("manifests"))
    }

    fn on(manifests: &Path) -> Self {
        Self::run(webhook(manifests))
    }

    /// The status and the body.
    fn curl(&self, path: &str, content_type: &str, body: &[u8]) -> (u16, String) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(body).unwrap();
        let output = Command::new("curl")
            .args([
                "-sk",
                "--noproxy",
                "*",
                "-w",
                "%{http_code}",
                "-H",
                &format!("Content-Type: {content_type}"),
            ])
            .args(["--data-binary", &format!("@{}", file.path().display())])
            .arg(format!("https://{}{path}", self.address))
            .output()
            .unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let (body, status) = text.split_at(text.len() - 3);
        (status.parse().unwrap(), body.into())
    }

    /// The response, with its patch decoded.
    fn admit(&self, path: &str, review: &Value) -> Value {
        let (status, body) = self.curl(path, "application/json", review.to_string().as_bytes());
        assert_eq!(status, 200, "{body}");
        let mut answer: Value = serde_json::from_str(&body).unwrap();
        assert_eq!(
            (&answer["apiVersion"], &answer["kind"]),
            (&review["apiVersion"], &review["kind"])
        );
        if let Some(patch) = answer["response"].get_mut("patch") {
            *patch =
                serde_json::from_slice(&BASE64_STANDARD.decode(patch.as_str().unwrap()).unwrap())
                    .unwrap();
        }
        answer["response"].take()
    }

    /// The pod as the API server would store it.
    fn create(&self, review: &Value) -> Value {
        let patch: json_patch::Patch =
            serde_json::from_value(self.admit("/mutate-pod", review)["patch"].take()).unwrap();
        let mut pod = review["request"]["object"].clone();
        json_patch::patch(&mut pod, &patch).unwrap();
        pod
    }

    fn subset(&self, case: &str) -> Value {
        self.create(&review(case))["metadata"]["labels"][marks::SUBSET].take()
    }
}

#[test]
fn every_fixture_gets_its_expected_answer() {
    for (case, path) in [
        ("create", "/mutate-pod"),
        ("dry-run", "/mutate-pod"),
        ("unrelated", "/mutate-pod"),
        ("delete", "/validate-pod"),
        ("eviction", "/validate-pod"),
        ("invalid-spread", "/validate-workloadspread"),
    ] {
        let mut answer = format!("{:#}\n", Server::start().admit(path, &review(case)));
        // The key of the creating record is random.
        let key = r#"\"uid\":\""#;
        if let Some(start) = answer.find(key).map(|at| at + key.len()) {
            answer.replace_range(start..start + 36, "RANDOM");
        }
        let expected = fixture(&format!("{case}.answer.json"));
        if std::env::var_os("GENERATE").is_some() {
            fs::write(&expected, &answer).unwrap();
        }
        assert_eq!(answer, fs::read_to_string(expected).unwrap(), "{case}");
    }
}

#[test]
fn repeated_calls_fill_one_subset_and_move_to_the_next() {
    let server = Server::start();
    let calls = ["dry-run", "dry-run", "create", "create", "dry-run", "create", "create", "create"];
    let expected =
        ["on-demand", "on-demand", "on-demand", "on-demand", "spot", "spot", "spot", "spot"];
    assert_eq!(calls.map(|case| server.subset(case)), expected);

    for case in ["delete", "eviction"] {
        assert_eq!(server.admit("/validate-pod", &review(case))["allowed"], true);
        assert_eq!(
            ["create", "create"].map(|case| server.subset(case)),
            ["on-demand", "spot"],
            "after {case}"
        );
    }
}

#[test]
fn a_field_that_no_type_knows_survives() {
    let mut review = review("create");
    let pod = &mut review["request"]["object"];
    pod["spec"]["futureField"] = json!({"list": [1, null]});
    pod["spec"]["containers"][0]["futureField"] = json!("kept");
    let server = Server::start();
    let patched = [(); 3].map(|()| server.create(&review));
    let spec = &patched[2]["spec"];
    assert_eq!(spec["containers"][0]["env"][0]["name"], "PREEMPTIBLE");
    assert_eq!(
        (&spec["futureField"], &spec["containers"][0]["futureField"]),
        (&json!({"list": [1, null]}), &json!("kept"))
    );
}

#[test]
fn bad_requests_get_a_clear_answer_and_the_server_carries_on() {
    let server = Server::start();
    let (json, good) = ("application/json", review("create").to_string());
    let nested = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for (path, content_type, body, status, reason) in [
        ("/mutate-pod", json, "", 400, "the body is empty"),
        ("/mutate-pod", json, &good[..good.len() / 2], 400, "not an AdmissionReview: EOF"),
        ("/validate-pod", json, "7", 400, "expected an AdmissionReview"),
        ("/validate-pod", json, &nested, 400, "not an AdmissionReview"),
        (
            "/validate-pod",
            json,
            r#"{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}"#,
            400,
            "missing field `request`",
        ),
        (
            "/mutate-pod",
            json,
            &good.replace("admission.k8s.io/v1", "v1"),
            400,
            "must have apiVersion admission.k8s.io/v1",
        ),
        (
            "/mutate-pod",
            json,
            &good.replace(r#""dryRun":false"#, r#""dryRun":"no""#),
            400,
            "expected a boolean",
        ),
        ("/mutate-pod", json, &" ".repeat(8 << 20), 413, "larger than 7 MiB"),
        ("/mutate-pod", "text/plain", &good, 415, "Content-Type: application/json"),
        ("/mutate", json, &good, 404, "/mutate-pod"),
    ] {
        let answer = server.curl(path, content_type, body.as_bytes());
        assert!(
            answer.0 == status && answer.1.contains(reason),
            "expected {status} {reason}, got {answer:?}"
        );
    }

    for (path, case, pointer, value, reason) in [
        ("/mutate-pod", "create", "/request/object", json!(null), "request.object is missing"),
        ("/mutate-pod", "create", "/request/object", json!("pod"), "expected a pod"),
        (
            "/mutate-pod",
            "create",
            "/request/object/metadata/labels",
            json!([1]),
            "request.object is malformed",
        ),
        (
            "/mutate-pod",
            "create",
            "/request/kind/kind",
            json!("Service"),
            "reviews kind Pod, not \"Service\"",
        ),
        (
            "/validate-pod",
            "delete",
            "/request/oldObject/metadata",
            json!(7),
            "request.oldObject is malformed",
        ),
        (
            "/validate-workloadspread",
            "create",
            "/request/name",
            json!("x"),
            "reviews kind WorkloadSpread",
        ),
        (
            "/validate-workloadspread",
            "invalid-spread",
            "/request/object/spec/subsets",
            json!({}),
            "spec.subsets: invalid type",
        ),
    ] {
        let mut review = review(case);
        review["request"]["name"] = json!("name");
        *review.pointer_mut(pointer).unwrap() = value;
        let response = server.admit(path, &review);
        assert_eq!(
            [&response["uid"], &response["allowed"], &response["status"]["code"]],
            [&review["request"]["uid"], &json!(false), &json!(400)]
        );
        assert!(response["status"]["message"].as_str().unwrap().contains(reason), "{response}");
    }
    assert_eq!(server.subset("create"), "on-demand");
}

#[test]
fn a_spread_alone_is_enough_and_a_wrong_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let write = |cap: &str| {
        let spec = format!(
            "{{targetRef: {{apiVersion: apps/v1, kind: Deployment, name: web}}, subsets: [{{name: a, maxReplicas: {cap}}}]}}"
        );
        let spread = format!(
            "apiVersion: apps.kruise.io/v1alpha1\nkind: WorkloadSpread\nmetadata: {{name: web}}\nspec: {spec}\n"
        );
        fs::write(folder.path().join("web.yaml"), spread).unwrap();
    };
    let error = || String::from_utf8(webhook(folder.path()).output().unwrap().stderr).unwrap();
    assert!(error().contains("holds no WorkloadSpread"));
    write("'50'");
    assert!(
        ["web.yaml, document 1", "spec.subsets[0].maxReplicas"]
            .iter()
            .all(|part| error().contains(part)),
        "{}",
        error()
    );

    write("1");
    let server = Server::on(folder.path());
    assert_eq!(["create", "create"].map(|case| server.subset(case)), [json!("a"), Value::Null]);
}
