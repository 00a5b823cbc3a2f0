//! The manual: its generated pages are current, and its links lead somewhere.

#![allow(clippy::unwrap_used, clippy::panic)]

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use spread_tests::{
    docs::{cell, expect_generated},
    repository,
    sandbox::{built, output},
};

/// Fields whose parts are Kubernetes' own, or are listed under another kind.
const NOT_EXPANDED: [&str; 14] = [
    "affinity",
    "conditions",
    "namespaceSelector",
    "preferredNodeSelector",
    "preferredNodeSelectorTerms",
    "requiredNodeSelector",
    "requiredNodeSelectorTerm",
    "selector",
    "tolerations",
    "undo",
    "moreDrains",
    "volumeClaimTemplates",
    "ports",
    "versionedSubsetStatuses",
];

fn add_fields(page: &mut String, path: &str, schema: &Value) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let (list, item) =
            if field["type"] == "array" { ("[]", &field["items"]) } else { ("", field) };
        let variants = item["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let type_ = match item["type"].as_str() {
            _ if item["enum"].is_array() => Vec::from_iter(variants).join(" or "),
            Some(type_) => type_.into(),
            None if item["x-kubernetes-int-or-string"] == true => "integer or string".into(),
            None => "any".into(),
        };
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
        let required = if is_required && path.starts_with("spec") { ", required" } else { "" };
        let meaning = cell(field["description"].as_str().unwrap_or_default());
        let path = format!("{path}.{name}{list}");
        *page += &format!("| `{path}` | {type_}{required} | {meaning} |\n");
        if !NOT_EXPANDED.contains(&&**name) {
            add_fields(page, &path, item);
        }
    }
}

#[test]
fn the_fields_are_those_that_the_crds_generate() {
    let mut page = String::from(
        "# Fields\n\nThis page lists the fields of each kind. `kubectl explain ws.spec` prints the same text.\n",
    );
    for crd in spread_core::kinds::crds() {
        let version = json!(crd.spec.versions[0]);
        let schema = &version["schema"]["openAPIV3Schema"];
        let (kind, group) = (crd.spec.names.kind, crd.spec.group);
        let (purpose, version) =
            (schema["description"].as_str().unwrap(), version["name"].as_str().unwrap());
        page += &format!("\n## {kind}\n\n{purpose} Its `apiVersion` is `{group}/{version}`.\n");
        for part in ["spec", "status"] {
            page += "\n| Field | Type | Meaning |\n|---|---|---|\n";
            add_fields(&mut page, part, &schema["properties"][part]);
        }
    }
    expect_generated("fields", "the API types in core/src", &page);
}

#[test]
fn the_values_are_those_that_the_chart_generates() {
    let values = fs::read_to_string(repository("charts/workload-spread/values.yaml")).unwrap();
    let page = format!(
        "# Chart values\n\nThese are all the chart's values, with their defaults. The chart refuses a misspelt one.\n\n```yaml\n{values}```\n"
    );
    expect_generated("values", "the chart's values.yaml", &page);
}

#[test]
fn the_commands_are_those_that_the_plugins_help_generates() {
    let help = |command: &[&str]| {
        output(Command::new(built("kubectl-spread")).args(command).arg("--help")).unwrap()
    };
    let (all, shared) = (help(&[]), "Options as in kubectl:");
    let mut page = format!(
        "# Commands\n\nThis is the help of `kubectl spread`. [The plugin's page](../plugin.md) explains what it prints.\n\n```text\n{all}```\n"
    );
    let commands = all.lines().skip_while(|line| *line != "Commands:").skip(1);
    for command in
        commands.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help")
    {
        let text = help(&[command]);
        page += &format!(
            "\n## {command}\n\n```text\n{}\n```\n",
            text.split(shared).next().unwrap().trim_end()
        );
    }
    let lines = Vec::from_iter(page.lines().map(str::trim_end));
    expect_generated("commands", "the plugin's help", &(lines.join("\n") + "\n"));
}

fn pages(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.filter(|path| path.extension().is_some_and(|end| end == "md")).collect()
}

/// A page without its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// Whether the page has a heading to which GitHub gives this anchor.
fn has_anchor(page: &Path, anchor: &str) -> bool {
    let is_kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
    prose(page).lines().filter(|line| line.starts_with('#')).any(|heading| {
        let words = heading.trim_start_matches('#').trim().to_lowercase();
        String::from_iter(words.chars().filter(is_kept)).replace(' ', "-") == anchor
    })
}

#[test]
fn no_link_is_broken() {
    let mut broken = Vec::new();
    for page in ["", "docs", "docs/guides", "docs/reference"]
        .into_iter()
        .flat_map(|one| pages(&repository(one)))
    {
        for link in
            prose(&page).split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_found = target.exists() && (anchor.is_empty() || has_anchor(&target, anchor));
            if !is_found && !link.starts_with("https://") {
                broken.push(format!("{}: {link}", page.file_name().unwrap().display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
