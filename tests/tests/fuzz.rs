//! Seeded fuzzing of what reads outside input: no panic, and no hang.
//!
//! Inputs are the fixtures and examples with parts swapped, dropped, repeated and replaced by
//! awkward values. `FUZZ_SECONDS=600` runs each target for that long instead of a fixed count.

#![allow(clippy::unwrap_used, clippy::panic)]

use std::{
    sync::mpsc,
    time::{Duration, Instant},
};

use axum::body::{Body, to_bytes};
use fastrand::Rng;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use serde_json::{Value, json};
use spread_core::{
    api::GROUP, grid::Blueprint, kinds, merge, spread::replicas_path, validation::extension,
};
use spread_shared::manifests;
use spread_tests::repository;

const QUICK_CASES: u64 = 3000;
/// Thousands of times what a case takes.
const HANG: Duration = Duration::from_secs(30);

/// Runs cases on another thread, so that one that never ends is reported with its seed.
fn fuzz<F: FnMut(&mut Rng)>(make_target: impl FnOnce() -> F + Send + 'static) {
    let duration =
        std::env::var("FUZZ_SECONDS").ok().map(|secs| Duration::from_secs(secs.parse().unwrap()));
    let (starting, started) = mpsc::channel();
    let cases = std::thread::spawn(move || {
        let (mut target, began) = (make_target(), Instant::now());
        for seed in (0..).take_while(|seed| {
            duration.map_or(*seed < QUICK_CASES, |duration| began.elapsed() < duration)
        }) {
            starting.send(seed).unwrap();
            target(&mut Rng::with_seed(seed));
        }
    });
    let mut seed = 0;
    loop {
        match started.recv_timeout(HANG) {
            Ok(next) => seed = next,
            Err(mpsc::RecvTimeoutError::Timeout) => panic!("seed {seed} hangs"),
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
        }
    }
    assert!(cases.join().is_ok(), "seed {seed} panics");
    println!("{} cases", seed + 1);
}

fn review(case: &str) -> Value {
    serde_json::from_slice(
        &std::fs::read(repository(&format!("tests/fixtures/{case}.review.json"))).unwrap(),
    )
    .unwrap()
}

fn examples() -> Vec<Value> {
    read_examples(false)
}

fn read_examples(recursive: bool) -> Vec<Value> {
    manifests::read(&repository("examples"), recursive)
        .unwrap()
        .into_iter()
        .map(|manifest| manifest.object)
        .collect()
}

const WORDS: [&str; 27] = [
    "${",
    "\"${peers}$${${config.é}",
    "/${member}(",
    "",
    "name",
    "main",
    "spec",
    "containers",
    "replicas",
    "0",
    "-1",
    "50%",
    "100%",
    "é.\u{0}/~",
    "web-4294967295",
    "StatefulSet",
    "Job",
    "UPDATE",
    "minReplicas",
    "patch",
    "delete",
    "replace",
    "$patch",
    "$retainKeys",
    "$setElementOrder/containers",
    "$deleteFromPrimitiveList/finalizers",
    "9999-12-31T23:59:59Z",
];

/// A random part of a value, at any depth.
fn part<'a>(rng: &mut Rng, value: &'a mut Value) -> &'a mut Value {
    let children = value
        .as_array()
        .map(Vec::len)
        .or(value.as_object().map(|fields| fields.len()))
        .unwrap_or(0);
    if children == 0 || rng.u8(..8) == 0 {
        return value;
    }
    let i = rng.usize(..children);
    match value {
        Value::Array(items) => part(rng, &mut items[i]),
        other => part(rng, other.as_object_mut().unwrap().values_mut().nth(i).unwrap()),
    }
}

fn mutate(rng: &mut Rng, value: &mut Value) {
    for _ in 0..rng.u8(..4) {
        let word = rng.choice(WORDS).unwrap();
        let new = match rng.u8(..8) {
            0..2 => part(rng, value).clone(),
            2 => json!(rng.choice([0, -1, 1, 101, i32::MAX.into(), i64::MAX, i64::MIN])),
            3 => rng
                .choice([
                    json!(null),
                    json!(true),
                    json!(0.5),
                    json!([]),
                    json!({}),
                    json!([null, {}]),
                ])
                .unwrap(),
            4 => (0..rng.u8(..150)).fold(json!(1), |inner, _| json!({word: inner})),
            _ => json!(rng.choice(WORDS)),
        };
        match (part(rng, value), rng.u8(..3)) {
            (Value::Object(fields), 0) => drop(fields.insert(word.into(), new)),
            (Value::Object(fields), 1) => fields.retain(|_, _| rng.u8(..4) > 0),
            (Value::Array(items), 0) => {
                items.extend(vec![items.first().cloned().unwrap_or(new); rng.usize(..40)])
            }
            (part, _) => *part = new,
        }
    }
}

#[test]
fn the_review_handler() {
    fuzz(|| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let _entered = runtime.enter();
        let service = TowerToHyperService::new(
            spread_webhook::offline_router(&repository("tests/fixtures/manifests")).unwrap(),
        );
        let mut reviews =
            vec![("/mutate-pod", review("create")), ("/mutate-pod", review("unrelated"))];
        reviews.extend(["delete", "eviction"].map(|case| ("/validate-pod", review(case))));
        for spread in examples().into_iter().filter(|object| object["kind"] == "WorkloadSpread") {
            let mut review = review("invalid-spread");
            review["request"]["object"] = spread;
            reviews.push(("/validate-workloadspread", review));
        }
        move |rng: &mut Rng| {
            let (path, mut review) = rng.choice(&reviews).unwrap().clone();
            let pointer = rng.choice([
                "",
                "/request/object",
                "/request/oldObject",
                "/request/object/spec",
                "/request/object/metadata",
            ]);
            mutate(rng, review.pointer_mut(pointer.unwrap()).unwrap_or(&mut Value::Null));
            let mut body = review.to_string().into_bytes();
            if rng.u8(..8) == 0 {
                let at = rng.usize(..body.len());
                if rng.bool() { body.truncate(at) } else { body[at] = rng.u8(..) }
            }
            let request = http::Request::post(path)
                .header("content-type", "application/json")
                .body(Body::from(body))
                .unwrap();
            let response = runtime.block_on(service.call(request)).unwrap();
            let (status, body) = (
                response.status(),
                runtime.block_on(to_bytes(response.into_body(), usize::MAX)).unwrap(),
            );
            let is_review = || {
                serde_json::from_slice::<Value>(&body).unwrap()["response"]["allowed"].is_boolean()
            };
            assert!(status == 400 || (status == 200 && is_review()), "{status} {body:?}");
        }
    });
}

#[test]
fn strategic_merge() {
    fuzz(|| {
        let mut pod = review("delete")["request"]["oldObject"].take();
        pod["metadata"]["managedFields"].take();
        pod["metadata"]["finalizers"] = json!(["main", "name"]);
        let ordered = json!({"spec": {"$setElementOrder/containers": [{"name": "main"}], "containers": pod["spec"]["containers"]}});
        move |rng: &mut Rng| {
            let (mut pod, mut patch) = (pod.clone(), rng.choice([&pod, &ordered]).unwrap().clone());
            mutate(rng, &mut pod);
            mutate(rng, &mut patch);
            if merge::apply(&mut pod, &patch).is_ok() {
                assert!(has_fields(&pod, &patch), "{patch} gave {pod}");
            }
        }
    });
}

/// Whether a merged object has what the patch says of it, outside of lists and directives.
fn has_fields(merged: &Value, patch: &Value) -> bool {
    match patch {
        Value::Object(fields) if fields.keys().any(|name| name == "$patch") => true,
        Value::Object(fields) => {
            let mut plain = fields.iter().filter(|(name, _)| !name.starts_with('$'));
            merged.is_object() && plain.all(|(name, inner)| has_fields(&merged[name], inner))
        }
        Value::Array(_) => true,
        scalar => merged == scalar,
    }
}

#[test]
fn the_replicas_path() {
    fuzz(|| {
        let workloads = examples();
        move |rng: &mut Rng| {
            let mut workload = rng.choice(&workloads).unwrap().clone();
            mutate(rng, &mut workload);
            let mut steps = vec!["spec", "template", "spec", "containers", "0"];
            steps.truncate(rng.usize(..=steps.len()));
            steps.extend((0..rng.u8(..3)).map(|_| rng.choice(WORDS).unwrap()));
            let path = steps.join(".");
            if let Err(why) = replicas_path::read(&workload, &path) {
                assert!(why.contains(&format!("{path:?}")), "{why}");
            }
        }
    });
}

#[test]
fn our_own_kinds() {
    let mut examples = read_examples(true);
    examples.retain(|example| example["apiVersion"].as_str().unwrap().starts_with(GROUP));
    fuzz(move || {
        move |rng| {
            let before = rng.choice(&examples).unwrap();
            let mut after = before.clone();
            mutate(rng, &mut after["spec"]);
            if kinds::check(&after, Some(before)).errors.is_empty()
                && let Ok(grid) = extension::parse(&after)
            {
                let unit = Blueprint {
                    grid: &grid,
                    unit: grid.spec.units.first().map_or("site", |unit| &unit.name),
                };
                assert!(
                    unit.stateful_set(1).is_ok() && !unit.services().is_empty(),
                    "what is accepted can be made"
                );
            }
        }
    });
}
