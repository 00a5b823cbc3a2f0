//! The list of reasons in the docs is generated from their enums.

use std::{collections::BTreeMap, fs};

use spread_core::{
    api::{
        BalanceRequiredReason, BlockedReason, HasNodesReason, OverflowReason, ProbeReason,
        SchedulableReason, SharedReason, SubsetNodesReason,
    },
    condition::{Reason, Unreconciled},
    config_sync::{RestartReason, SyncReason},
    fleet::{NoticeReason, PolicyReason, SkipReason, WorkloadsReason, WriteReason},
    grid::GridReason,
    rebalancer::RebalancerReason,
    status::{BalanceReason, NodesReason, SpreadReason},
};

const INTRODUCTION: &str = "<!-- Generated from the enums of reasons in core/src by `make generate`. -->

# Reasons

Each condition in a status has a reason, and a message with the details of the case. This page lists every reason, with what it means
and what to do. A reason that names no step needs none.
";

/// By the type of the condition, the rows of its table.
type Tables = Vec<(&'static str, BTreeMap<&'static str, &'static str>)>;

fn add<R: Reason>(tables: &mut Tables) {
    if tables.last().is_none_or(|(condition, _)| *condition != R::CONDITION) {
        tables.push((R::CONDITION, BTreeMap::new()));
    }
    if let Some((_, rows)) = tables.last_mut() {
        rows.extend(R::ALL.iter().map(|reason| (reason.name(), reason.meaning())));
    }
}

fn section(title: &str, enums: &[fn(&mut Tables)]) -> String {
    let mut tables = Tables::new();
    enums.iter().for_each(|add| add(&mut tables));
    let mut text = format!("\n## {title}\n");
    for (condition, rows) in tables {
        text += &format!("\n| `{condition}` | Meaning, and what to do |\n|---|---|\n");
        text.extend(rows.iter().map(|(name, meaning)| format!("| `{name}` | {meaning} |\n")));
    }
    text
}

#[test]
fn the_list_of_reasons_is_the_one_that_the_enums_generate() {
    let of_subsets = [
        add::<SchedulableReason>,
        add::<ProbeReason>,
        add::<SharedReason>,
        add::<HasNodesReason>,
        add::<SubsetNodesReason>,
        add::<OverflowReason>,
        add::<BalanceRequiredReason>,
        add::<BlockedReason>,
    ];
    let of_policies = [
        add::<Unreconciled>,
        add::<PolicyReason>,
        add::<WorkloadsReason>,
        add::<SkipReason>,
        add::<WriteReason>,
        add::<NoticeReason>,
    ];
    let page = [
        INTRODUCTION.into(),
        section("WorkloadSpread", &[add::<SpreadReason>, add::<BalanceReason>, add::<NodesReason>]),
        section("A subset of a WorkloadSpread", &of_subsets),
        section("SpreadPolicy", &of_policies),
        section("Rebalancer", &[add::<Unreconciled>, add::<RebalancerReason>]),
        section("StatefulGrid", &[add::<Unreconciled>, add::<GridReason>]),
        section("ConfigSync", &[add::<Unreconciled>, add::<SyncReason>, add::<RestartReason>]),
    ]
    .concat();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/reasons.md");
    if std::env::var_os("GENERATE").is_some() {
        fs::write(path, &page).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == page,
        "docs/reference/reasons.md is out of date; run `make generate`"
    );
}
