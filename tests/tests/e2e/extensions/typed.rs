//! `check` and `kubectl apply --dry-run=server` agree on manifests as people type them.

use std::{fs, process::Command};

use fastrand::Rng;
use serde_json::Value;
use spread_tests::{
    Namespace,
    manifests::example,
    sandbox::{built, output},
    variable,
};

use super::EXTENDED;

const EXAMPLES: [&str; 9] = [
    "three-zones",
    "on-demand-base",
    "spot-with-fallback",
    "elastic-overflow",
    "rebalancer/haproxy",
    "rebalancer/return-to-spot",
    "grid/edge-sites",
    "grid/compute-groups",
    "config-sync/caddy",
];
const SCALARS: [&str; 32] = [
    "2",
    "2.0",
    "2.5",
    "1e1",
    "+3",
    "-1",
    "0",
    "010",
    "08",
    "0x10",
    "0o7",
    "0b11",
    "1_0",
    "3.",
    ".5",
    "3000000000",
    "'2'",
    "50%",
    "yes",
    "No",
    "y",
    "on",
    "true",
    "null",
    "~",
    "''",
    "2024-01-01",
    "!!str 5",
    "[]",
    "{}",
    "[null]",
    "a b",
];
/// Each is a key and its value, for the object's own metadata.
const METADATA: [(&str, &str); 10] = [
    ("labels", "{team: a}"),
    ("labels", "{version: 1.0}"),
    ("labels", "{on: 'on'}"),
    ("labels", "{a b: c}"),
    ("labels", "{team: }"),
    ("label", "{team: a}"),
    ("annotations", "{Example.com/a: b c}"),
    ("annotations", "{prune: false}"),
    ("creationTimestamp", "null"),
    ("finalizers", "[example.com/keep]"),
];

/// YAML before it is read: a scalar is its spelling, and a key may repeat.
#[derive(Clone)]
enum Form {
    Scalar(String),
    List(Vec<Form>),
    Map(Vec<(String, Form)>),
}

impl Form {
    fn of(value: &Value) -> Self {
        match value {
            Value::Array(items) => Self::List(items.iter().map(Self::of).collect()),
            Value::Object(fields) => Self::Map(
                fields.iter().map(|(key, value)| (key.clone(), Self::of(value))).collect(),
            ),
            scalar => Self::Scalar(scalar.to_string()),
        }
    }

    fn flow(&self) -> String {
        match self {
            Self::Scalar(text) => text.clone(),
            Self::List(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(Self::flow)).join(", "))
            }
            Self::Map(fields) => {
                let fields = fields.iter().map(|(key, value)| format!("{key}: {}", value.flow()));
                format!("{{{}}}", Vec::from_iter(fields).join(", "))
            }
        }
    }

    /// What follows a key or a dash, in either style.
    fn typed(&self, indent: &str, rng: &mut Rng) -> String {
        let entries: Vec<_> = match self {
            Self::Scalar(_) => Vec::new(),
            Self::List(items) => items.iter().map(|item| ("-".to_owned(), item)).collect(),
            Self::Map(fields) => {
                fields.iter().map(|(key, value)| (format!("{key}:"), value)).collect()
            }
        };
        if entries.is_empty() || (!indent.is_empty() && rng.u8(..4) == 0) {
            return format!(" {}{}", self.flow(), ["", "", "  # why"][rng.usize(..3)]);
        }
        let deeper = format!("{indent}  ");
        entries
            .iter()
            .map(|(lead, value)| format!("\n{indent}{lead}{}", value.typed(&deeper, rng)))
            .collect()
    }
}

/// Makes one slip, or one liberty that YAML allows, in these fields or below them.
fn mistype(fields: &mut Vec<(String, Form)>, rng: &mut Rng) {
    let Some(at) = rng.choice(0..fields.len()) else { return };
    let scalar = Form::Scalar(rng.choice(SCALARS).unwrap().into());
    let (key, value) = &mut fields[at];
    let below = match &mut *value {
        Form::List(items) => rng.choice(items),
        other => Some(other),
    };
    if let Some(Form::Map(below)) = below.filter(|_| rng.u8(..8) > 0) {
        return match rng.u8(..8) {
            // The last line has lost its indentation.
            0 => {
                let last = below.pop();
                fields.extend(last);
            }
            _ => mistype(below, rng),
        };
    }
    let key = key.clone();
    let merge = |field| ("<<".to_owned(), Form::Map(vec![field]));
    match rng.u8(..11) {
        0 => fields[at].0 = key[1..].to_owned() + "x",
        1 => fields
            .push((format!("{key}s"), Form::Scalar(rng.choice(["[]", "{}", "~"]).unwrap().into()))),
        2 => drop(fields.remove(at)),
        3 => fields.insert(0, (key, scalar)),
        4 => fields.push((key, scalar)),
        5 => fields.insert(0, merge((key, scalar))),
        6 => fields.push(merge((key, scalar))),
        7 => fields[at] = merge(fields[at].clone()),
        _ => fields[at].1 = scalar,
    }
}

fn typed_manifest(seed: u64, objects: &[Value]) -> String {
    let rng = &mut Rng::with_seed(seed);
    let object = rng.choice(objects).unwrap();
    let mut body = vec![("spec".to_owned(), Form::of(&object["spec"]))];
    (0..rng.u8(1..3)).for_each(|_| mistype(&mut body, rng));
    body.retain(|(key, _)| !["apiVersion", "kind", "metadata"].contains(&key.as_str()));
    let prefix = if rng.u8(..40) == 0 { "Case" } else { "case" };
    let extra = rng.choice(METADATA).filter(|_| rng.u8(..5) == 0);
    let extra = extra.map(|(key, value)| format!("\n  {key}: {value}")).unwrap_or_default();
    let text = format!(
        "apiVersion: {}\nkind: {}\nmetadata:\n  name: {prefix}-{seed}{extra}{}\n",
        object["apiVersion"],
        object["kind"],
        if body.is_empty() { String::new() } else { Form::Map(body).typed("", rng) }
    );
    if rng.u8(..5) == 0 { format!("\u{feff}---\n{text}").replace('\n', "\r\n") } else { text }
}

/// As a client-side apply leaves it.
fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        Value::Object(fields) => {
            let kept = fields.iter().filter(|(_, value)| !value.is_null());
            kept.map(|(key, value)| (key, without_nulls(value))).collect()
        }
        scalar => scalar.clone(),
    }
}

#[test]
fn check_refuses_what_kubectl_cannot_apply_and_reads_the_rest_alike() {
    let (ns, folder) = (Namespace::new(&EXTENDED), tempfile::tempdir().unwrap());
    let is_ours = |object: &Value| object["apiVersion"].as_str().unwrap().contains(".io/");
    let objects = Vec::from_iter(EXAMPLES.into_iter().flat_map(example).filter(is_ours));
    let first = variable("TYPED_START").unwrap_or(0);
    let seeds = first..first + variable("TYPED_CASES").unwrap_or(40);
    let file = |seed| folder.path().join(format!("{seed}.yaml"));
    seeds.clone().for_each(|seed| fs::write(file(seed), typed_manifest(seed, &objects)).unwrap());

    // kubectl goes on after a file that it cannot apply, but then prints only names.
    let apply = |format| {
        let mut apply = ns.kubectl_command(&["apply", "--dry-run=server", "-o", format]);
        apply.current_dir(&folder);
        apply
    };
    let names = String::from_utf8(apply("name").args(["-f", "."]).output().unwrap().stdout);
    let names = names.unwrap();
    let files = names.lines().map(|name| format!("-f{}.yaml", name.rsplit('-').next().unwrap()));
    let list: Value = serde_json::from_str(&output(apply("json").args(files)).unwrap()).unwrap();
    let applied = list["items"].as_array().unwrap();
    let mut differences = Vec::new();
    for seed in seeds.clone() {
        let stored = applied.iter().find(|one| one["metadata"]["name"] == format!("case-{seed}"));
        let checked =
            output(Command::new(built("kubectl-spread")).args(["check", "-f"]).arg(file(seed)));
        let read = || spread_shared::manifests::read(&file(seed), false).unwrap().remove(0).object;
        // Our own kinds have defaults, so what kubectl sent is in its annotation.
        let sent = stored.map(|one| {
            let sent =
                &one["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"];
            without_nulls(&serde_json::from_str::<Value>(sent.as_str().unwrap()).unwrap()["spec"])
        });
        if sent != checked.is_ok().then(|| without_nulls(&read()["spec"])) {
            let by_kubectl =
                ns.kubectl(&["apply", "--dry-run=server", "-f", file(seed).to_str().unwrap()]);
            let text = fs::read_to_string(file(seed)).unwrap();
            differences
                .push(format!("seed {seed}\n{text}kubectl: {by_kubectl:?}\ncheck: {checked:?}\n"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    let (accepted, all) = (applied.len(), seeds.count());
    println!("kubectl applied {accepted} of {all}");
    assert!((all / 10..all * 9 / 10).contains(&accepted));
}
